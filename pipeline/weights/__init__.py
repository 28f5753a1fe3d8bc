"""Reads a checkpoint's tensors, in each form that they are stored in."""
