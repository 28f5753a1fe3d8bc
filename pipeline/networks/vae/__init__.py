"""The autoencoders that turn pictures into latents and back."""
