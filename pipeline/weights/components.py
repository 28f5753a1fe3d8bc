"""Opens the weights of one part of a picture model, from its checkpoint or from a file that replaces it."""

import logging
from functools import partial

import torch

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.weights.files import index_files, read_shard_index, single_files, weight_files
from inkmill.pipeline.weights.names import short_name
from inkmill.pipeline.weights.quantized import StoredTensor
from inkmill.pipeline.weights.stored import StoredWeights, Weights

log = logging.getLogger(__name__)

# An encoder's single file often lacks these, since drawing from text alone needs neither.
_OPTIONAL = {"visual.": "vision tower", "lm_head.": "text head"}


def open_component(
    checkpoint: Checkpoint, options: EngineOptions, name: str, device: torch.device, dtype: torch.dtype
) -> Weights:
    """`name` is "transformer", "text_encoder" or "vae". Only that part of the checkpoint is downloaded."""
    # Every single file is checked now, so that the last cannot be refused after the first has been loaded.
    replaced = {part: index_files(part, paths) for part, paths in single_files(options).items()}
    if name not in replaced:
        checkpoint.fetch(f"{name}/*.safetensors", f"{name}/*.safetensors.index.json")
        return StoredWeights(checkpoint.folder / name, device, dtype, memory_gib=options.memory_gib)
    tensors = replaced[name]
    lacking = [prefix for prefix in _OPTIONAL if not any(key.startswith(prefix) for key in tensors)]
    return StoredWeights(
        getattr(options, name),
        device,
        dtype,
        tensors=tensors,
        borrow=partial(_borrow, checkpoint, lacking),
        memory_gib=options.memory_gib,
    )


def _borrow(checkpoint: Checkpoint, lacking: list[str], wanted: str) -> dict[str, StoredTensor]:
    """Take the vision tower or the text head from the checkpoint, downloading only the shards with it."""
    prefix = next((prefix for prefix in lacking if wanted.startswith(prefix)), None)
    if prefix is None:
        return {}
    folder = checkpoint.folder / "text_encoder"
    index = folder / "model.safetensors.index.json"
    log.info("--text-encoder has no %s, so that of %s is used.", _OPTIONAL[prefix], checkpoint.source)
    try:
        checkpoint.fetch(f"text_encoder/{index.name}", "text_encoder/model.safetensors")
        if index.is_file():
            homes = read_shard_index(index)
            shards = sorted({shard for name, shard in homes.items() if short_name(name).startswith(prefix)})
            checkpoint.fetch(*(f"text_encoder/{shard}" for shard in shards))
            paths = tuple(folder / shard for shard in shards)
        else:
            paths = weight_files(folder)
        tensors = index_files("text_encoder", paths)
    except SetupError as error:
        raise SetupError(
            f"--text-encoder has no {_OPTIONAL[prefix]}, and the model cannot supply one: {error}"
        ) from None
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
