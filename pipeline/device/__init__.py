"""The device: what it is, whether a model fits it, its time and its memory."""
