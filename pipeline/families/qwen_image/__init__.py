"""Qwen-Image and Qwen-Image-Edit, which share a two-stream transformer, an encoder and a VAE."""
