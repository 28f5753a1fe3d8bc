"""Small random checkpoints, and how far apart two pictures are."""

import io

import numpy as np
from PIL import Image

from harness.random_checkpoint import Shape, write_configuration, write_weights
from inkmill.pipeline.pictures.write import on_white


def small_shape(*, turbo=False, **overrides):
    parts = {
        "transformer": {
            "num_layers": 3,
            "num_attention_heads": 4,
            "attention_head_dim": 16,
            "axes_dims_rope": [4, 6, 6],
        },
        "vae": {"base_dim": 4, "decoder_base_dim": 6, "z_dim": 8, "num_res_blocks": 1},
        "text": {
            "hidden_size": 48,
            "intermediate_size": 64,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "vocab_size": 420,
            "rope_scaling": {"mrope_interleaved": True, "mrope_section": [4, 2, 2], "rope_type": "default"},
        },
        "vision": {
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "num_position_embeddings": 36,
            "deepstack_visual_indexes": [0, 1],
        },
    }
    merged = {name: part | overrides.get(name, {}) for name, part in parts.items()}
    return Shape(**merged, least_resolution=48, turbo=turbo)


def make_checkpoint(folder, shape):
    write_weights(write_configuration(folder, shape), shape)
    (folder / "inkmill.json").write_text('{"defaults": {"resolution": 64, "num_inference_steps": 4}}')
    return folder


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)), dtype=float)


def difference(first, second):
    return np.abs(pixels(first) - pixels(second)).mean()


def error(got, wanted):
    """Return the norm of the difference between two tensors, divided by the norm of the second."""
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


def psnr(first: bytes, second: bytes) -> float:
    one, other = (np.asarray(on_white(Image.open(io.BytesIO(data))), dtype=float) for data in (first, second))
    return float(10 * np.log10(255**2 / max(np.square(one - other).mean(), 1e-5)))
