"""The one engine that runs every picture family, over the `Denoiser` interface."""
