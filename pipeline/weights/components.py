"""Opens the weights of one part of a picture model."""

import torch

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.weights.stored import StoredWeights, Weights


def open_component(
    checkpoint: Checkpoint, options: EngineOptions, name: str, device: torch.device, dtype: torch.dtype
) -> Weights:
    """`name` is "transformer", "text_encoder" or "vae". Only that part is downloaded."""
    checkpoint.fetch(f"{name}/*.safetensors", f"{name}/*.safetensors.index.json")
    return StoredWeights(checkpoint.folder / name, device, dtype)
