"""The engine that runs any picture family's denoiser."""
