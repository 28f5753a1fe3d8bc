"""What diffusion transformers share."""

TIME_CHANNELS = 256  # of the sinusoids that tell a transformer the time
