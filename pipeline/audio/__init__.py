"""Reads recordings and writes sound files."""
