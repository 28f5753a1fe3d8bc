"""The RGBA autoencoder, 16 pixels to a token. Still images make it plain 2D, in [height, width, channels]."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from inkmill.pipeline.families.qwen_image_21.config import TOKEN_PIXELS, VaeConfig
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.networks.vae.blocks import Conv, DownStage, Head, Middle, RowLocal, UpStage
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.weights.stored import Weights

STRIP_PIXELS = 600_000  # decoding takes about 2 KB a pixel at full size


class Vae:
    def __init__(self, config: VaeConfig, weights: Weights, kernels: PlainKernels) -> None:
        blocks, latent, in_time = config.num_res_blocks, config.z_dim, config.temperal_downsample
        last = len(config.dim_mult) - 1

        widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
        self._encoder: list[Callable[[Tensor], Tensor]] = [
            Conv(weights, "encoder.conv_in", config.in_channels, widths[0]),
            *(
                DownStage(weights, kernels, index, pair, blocks, None if index == last else in_time[index])
                for index, pair in enumerate(pairwise(widths))
            ),
            Middle(weights, kernels, "encoder.mid_block", widths[-1]),
            Head(weights, kernels, "encoder", widths[-1], 2 * latent),
            Conv(weights, "quant_conv", 2 * latent, 2 * latent, kernel=1),
        ]

        base = config.decoder_base_dim or config.base_dim
        widths = [base * factor for factor in (config.dim_mult[-1], *config.dim_mult[::-1])]
        first, *stages = (
            UpStage(weights, kernels, index, pair, blocks + 1, None if index == last else in_time[-1 - index])
            for index, pair in enumerate(pairwise(widths))
        )
        self._whole: list[Callable[[Tensor], Tensor]] = [
            Conv(weights, "post_quant_conv", latent, latent, kernel=1),
            Conv(weights, "decoder.conv_in", latent, widths[0]),
            Middle(weights, kernels, "decoder.mid_block", widths[0]),
            first,
        ]
        self._local: list[RowLocal] = [
            *stages,
            Head(weights, kernels, "decoder", widths[-1], config.out_channels),
        ]
        weights.finish()

        self._dtype, device = kernels.dtype, first.device
        self._mean = torch.tensor(config.latents_mean, device=device)
        self._deviation = torch.tensor(config.latents_std, device=device)

    def encode(self, pixels: Tensor) -> Tensor:
        """RGBA bytes to normalised latents, [tokens, channels]."""
        x = (pixels / 127.5 - 1).to(self._dtype)
        for layer in self._encoder:
            x = layer(x)
        mean = x.flatten(0, 1)[:, : len(self._mean)]
        return (mean - self._mean) / self._deviation

    def decode(self, latents: Tensor, size: Size, strip_pixels: int = STRIP_PIXELS) -> Tensor:
        """Normalised latents to RGBA, about -1 to 1. Strips bound the memory, and overlap to be exact."""
        x = (latents * self._deviation + self._mean).to(self._dtype).unflatten(0, size.grid)
        for layer in self._whole:
            x = layer(x)
        strips = math.ceil(size.pixels / strip_pixels)
        rows = math.ceil(size.grid[0] / strips) * TOKEN_PIXELS
        tops = range(0, size.height, rows)
        return torch.cat([_strip(self._local, x, top, min(top + rows, size.height)) for top in tops])


def _strip(layers: Sequence[RowLocal], x: Tensor, top: int, bottom: int) -> Tensor:
    """Rows `top` to `bottom` of what `layers` make of `x`. Each layer runs on only the rows that it needs."""
    if not layers:
        return x[top:bottom]
    *earlier, layer = layers
    height = len(x) * math.prod(before.zoom for before in earlier)
    start = max(0, top // layer.zoom - layer.reach)
    stop = min(height, math.ceil(bottom / layer.zoom) + layer.reach)
    offset = start * layer.zoom
    return layer(_strip(earlier, x, start, stop))[top - offset : bottom - offset]


def to_bytes(image: Tensor) -> Tensor:
    return ((image.float() * 0.5 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)
