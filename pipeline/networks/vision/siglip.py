"""SigLIP 2's tower in its NaFlex form, which sees a picture in its own shape, as a fixed number of rows."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.networks.language.model import VisionFeatures
from inkmill.pipeline.networks.vision.config import SiglipConfig, SiglipProcessor
from inkmill.pipeline.weights.stored import Weights

Layer = Callable[[Tensor], Tensor]


def load_linear(weights: Weights, name: str, inputs: int, outputs: int) -> Layer:
    weight = weights.take(f"{name}.weight", outputs, inputs)
    return partial(functional.linear, weight=weight, bias=weights.take(f"{name}.bias", outputs))


class SiglipTower:
    def __init__(self, config: SiglipConfig, processor: SiglipProcessor, weights: Weights, at: str) -> None:
        self._config = config
        self._processor = processor
        width = config.hidden_size
        side = math.isqrt(config.num_patches)
        self._embed = load_linear(
            weights, f"{at}.embeddings.patch_embedding", 3 * config.patch_size**2, width
        )
        table = weights.take(f"{at}.embeddings.position_embedding.weight", config.num_patches, width)
        self._positions = table.T.reshape(1, width, side, side).float()
        self._dtype = table.dtype
        self._mean = torch.tensor(processor.image_mean, device=table.device)
        self._deviation = torch.tensor(processor.image_std, device=table.device)
        self._blocks = [
            _Block(config, weights, f"{at}.encoder.layers.{index}")
            for index in range(config.num_hidden_layers)
        ]
        self._final_norm = _norm(config, weights, f"{at}.post_layernorm")

    def resized(self, pixels: Tensor) -> Tensor:
        """RGB bytes on the host, at the largest size whose patches are within the limit."""
        height, width, _ = pixels.shape
        most = self._processor.max_num_patches

        def grid(scale: Fraction) -> tuple[int, int]:
            return math.ceil(height * scale), math.ceil(width * scale)

        scales = (Fraction(count, side) for side in (height, width) for count in range(1, most + 1))
        rows, columns = grid(max(scale for scale in scales if math.prod(grid(scale)) <= most))
        size = (rows * self._config.patch_size, columns * self._config.patch_size)
        scaled = functional.interpolate(
            pixels[None].permute(0, 3, 1, 2), size, mode="bilinear", antialias=True
        )
        return scaled[0].permute(1, 2, 0).contiguous()

    def see(self, pixels: Tensor) -> VisionFeatures:
        """The rows after the picture's are padding. No row attends to them, but they have states too."""
        patch = self._config.patch_size
        grid = (pixels.shape[0] // patch, pixels.shape[1] // patch)
        values = (pixels / 255 - self._mean) / self._deviation
        patches = values.view(grid[0], patch, grid[1], -1).transpose(1, 2).flatten(2).flatten(0, 1)
        spare = self._processor.max_num_patches - len(patches)
        positions = functional.interpolate(self._positions, grid, mode="bilinear", antialias=True)
        positions = positions[0].flatten(1).T.to(self._dtype)
        x = self._embed(functional.pad(patches, (0, 0, 0, spare)).to(self._dtype))
        x = x + torch.cat([positions, positions[:1].expand(spare, -1)])
        for block in self._blocks:
            x = block(x, len(patches))
        return VisionFeatures(grid, self._final_norm(x))


class _Block:
    def __init__(self, config: SiglipConfig, weights: Weights, at: str) -> None:
        width = config.hidden_size
        self._heads = config.num_attention_heads
        self._attention_norm = _norm(config, weights, f"{at}.layer_norm1")
        self._mlp_norm = _norm(config, weights, f"{at}.layer_norm2")
        self._widen = load_linear(weights, f"{at}.mlp.fc1", width, config.intermediate_size)
        self._narrow = load_linear(weights, f"{at}.mlp.fc2", config.intermediate_size, width)
        *self._qkv, self._out = (
            load_linear(weights, f"{at}.self_attn.{name}_proj", width, width)
            for name in ("q", "k", "v", "out")
        )

    def __call__(self, x: Tensor, seen: int) -> Tensor:
        normed = self._attention_norm(x)
        query, key, value = (
            side(normed).view(1, len(x), self._heads, -1).transpose(1, 2) for side in self._qkv
        )
        attended = functional.scaled_dot_product_attention(query, key[:, :, :seen], value[:, :, :seen])
        x = x + self._out(attended[0].transpose(0, 1).flatten(1))
        return x + self._narrow(functional.gelu(self._widen(self._mlp_norm(x)), approximate="tanh"))


def _norm(config: SiglipConfig, weights: Weights, name: str) -> Layer:
    gain, shift = (weights.take(f"{name}.{part}", config.hidden_size) for part in ("weight", "bias"))
    return partial(
        functional.layer_norm, normalized_shape=gain.shape, weight=gain, bias=shift, eps=config.layer_norm_eps
    )
