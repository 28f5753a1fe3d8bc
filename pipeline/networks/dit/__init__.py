"""What diffusion transformers share."""
