"""Pictures to tokens and back, at 16 pixels to a token's side, whichever layers do it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.networks.vae.blocks import Head, Middle, RowLocal, Source
from inkmill.pipeline.networks.vae.config import STRIP_PIXELS, VaeConfig, VideoVaeConfig
from inkmill.pipeline.pictures.sizes import TOKEN_PIXELS, Size
from inkmill.pipeline.weights.stored import Weights

Layer = Callable[[Tensor], Tensor]


class Vae(ABC):
    config: VaeConfig | VideoVaeConfig
    alpha: bool  # whether its pictures are RGBA, and not RGB
    patch: int  # latents to a token's side
    token_channels: int

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """RGBA bytes to normalised latents, [tokens, channels]."""

    @abstractmethod
    def decode(self, tokens: Tensor, size: Size) -> Tensor:
        """Normalised latents to RGBA, about -1 to 1."""


class StripVae(Vae):
    """The layers that Qwen's two share. A subclass supplies the stages that change the size."""

    config: VaeConfig
    has_frames: bool  # whether its kernels are stored with an axis for time

    def __init__(self, config: VaeConfig, weights: Weights, kernels: Kernels, device: torch.device) -> None:
        self.config = config
        self.token_channels = config.z_dim * self.patch**2
        self._dtype = kernels.dtype
        self._mean = torch.tensor(config.latents_mean, device=device)
        self._deviation = torch.tensor(config.latents_std, device=device)

        source = Source(weights, kernels, self.has_frames)
        colours = 3 + self.alpha
        latent = config.z_dim
        widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
        self.encoder: Sequence[Layer] = [
            source.conv("encoder.conv_in", colours, widths[0]),
            *self.down_stages(source, widths),
            Middle(source, "encoder.mid_block", widths[-1]),
            Head(source, "encoder", widths[-1], 2 * latent),
            source.conv("quant_conv", 2 * latent, 2 * latent, kernel=1),
        ]

        widths = [config.decoder_width * factor for factor in (config.dim_mult[-1], *config.dim_mult[::-1])]
        first, *stages = self.up_stages(source, widths)
        # The decoder's first layers see the whole picture, and the rest can run in strips.
        self.whole: Sequence[Layer] = [
            source.conv("post_quant_conv", latent, latent, kernel=1),
            source.conv("decoder.conv_in", latent, widths[0]),
            Middle(source, "decoder.mid_block", widths[0]),
            first,
        ]
        self.local: Sequence[RowLocal] = [*stages, Head(source, "decoder", widths[-1], colours)]
        weights.finish()

    @abstractmethod
    def down_stages(self, source: Source, widths: Sequence[int]) -> Sequence[Layer]:
        """The encoder's layers that take a picture from each of `widths` to the next."""

    @abstractmethod
    def up_stages(self, source: Source, widths: Sequence[int]) -> Sequence[RowLocal]:
        """The decoder's stages, one from each of `widths` to the next."""

    def encode(self, pixels: Tensor) -> Tensor:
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
        """Strips bound the memory, and overlap to be exact."""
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
