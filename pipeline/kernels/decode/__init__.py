"""Kernels for passes with a few rows in each of many sequences, which is how text and speech are made."""
