"""Qwen-Image-2.1: text to image, and edits from reference images."""
