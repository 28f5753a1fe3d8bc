"""Brings stored data to the present format. Each folder here makes one format from the one before it."""
