"""The encoders and autoencoders that checkpoints share."""
