"""Kernels for passes with a few rows in each of many streams, which is how text and speech are made."""
