"""Pictures to tokens and back, at 16 pixels to a token's side, whichever layers do it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.networks.vae.blocks import RowLocal
from inkmill.pipeline.networks.vae.config import STRIP_PIXELS, VaeConfig
from inkmill.pipeline.pictures.sizes import TOKEN_PIXELS, Size

Layer = Callable[[Tensor], Tensor]


class Vae:
    """A subclass sets the three lists of layers."""

    alpha: bool  # whether its pictures are RGBA, and not RGB
    patch: int  # latents to a token's side
    encoder: Sequence[Layer]
    whole: Sequence[Layer]  # the decoder's first layers, which see the whole picture
    local: Sequence[RowLocal]  # and the rest, which can run in strips

    def __init__(self, config: VaeConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self._dtype = dtype
        self._mean = torch.tensor(config.latents_mean, device=device)
        self._deviation = torch.tensor(config.latents_std, device=device)

    def encode(self, pixels: Tensor) -> Tensor:
        """RGBA bytes to normalised latents, [tokens, channels]."""
        x = (pixels[..., : 3 + self.alpha] / 127.5 - 1).to(self._dtype)
        for layer in self.encoder:
            x = layer(x)
        latents = (x[..., : len(self._mean)] - self._mean) / self._deviation
        return (
            latents.unfold(0, self.patch, self.patch)
            .unfold(1, self.patch, self.patch)
            .flatten(2)
            .flatten(0, 1)
        )

    def decode(self, tokens: Tensor, size: Size, strip_pixels: int = STRIP_PIXELS) -> Tensor:
        """Normalised latents to RGBA, about -1 to 1. Strips bound the memory, and overlap to be exact."""
        patches = tokens.view(*size.grid, -1, self.patch, self.patch)
        latents = patches.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        x = (latents * self._deviation + self._mean).to(self._dtype)
        for layer in self.whole:
            x = layer(x)
        strips = math.ceil(size.pixels / strip_pixels)
        rows = math.ceil(size.grid[0] / strips) * TOKEN_PIXELS
        tops = range(0, size.height, rows)
        image = torch.cat([_strip(self.local, x, top, min(top + rows, size.height)) for top in tops])
        return image if self.alpha else functional.pad(image, (0, 1), value=1)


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
