"""Qwen-Image-2.1's RGBA autoencoder: 16 pixels to a latent, with a shortcut around each stage."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.networks.vae.autoencoder import Layer, StripVae
from inkmill.pipeline.networks.vae.blocks import Doubling, Halving, Residual, RowLocal, Source, residuals
from inkmill.pipeline.networks.vae.config import VaeConfig


class RgbaVae(StripVae):
    alpha = True
    patch = 1
    has_frames = False

    def down_stages(self, source: Source, widths: Sequence[int]) -> list[Layer]:
        return [_DownStage(source, self.config, index, pair) for index, pair in enumerate(pairwise(widths))]

    def up_stages(self, source: Source, widths: Sequence[int]) -> list[RowLocal]:
        return [_UpStage(source, self.config, index, pair) for index, pair in enumerate(pairwise(widths))]


class _DownStage:
    """Every stage but the last halves the picture's sides."""

    def __init__(self, source: Source, config: VaeConfig, index: int, widths: tuple[int, int]) -> None:
        name = f"encoder.down_blocks.{index}"
        self._blocks = residuals(source, name, widths, config.num_res_blocks)
        self._in_time = False
        self._halve = None
        if index < len(config.dim_mult) - 1:
            self._in_time = config.temperal_downsample[index]
            self._halve = Halving(source, f"{name}.downsampler", widths[1], self._in_time)

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for block in self._blocks:
            y = block(y)
        if self._halve:
            y = self._halve(y)
        return y + self._shortcut(x, *y.shape)

    def _shortcut(self, x: Tensor, height: int, width: int, channels: int) -> Tensor:
        """Fold each 2x2 of pixels into channels, after an empty frame if time is halved, and average."""
        side = len(x) // height
        folded = x.view(height, side, width, side, -1).permute(0, 2, 4, 1, 3).flatten(3)
        if self._in_time:
            folded = functional.pad(folded, (side * side, 0))
        return folded.reshape(height, width, channels, -1).mean(dim=-1)


class _UpStage:
    """Every stage but the last doubles the picture's sides, and has a shortcut."""

    def __init__(self, source: Source, config: VaeConfig, index: int, widths: tuple[int, int]) -> None:
        name = f"decoder.up_blocks.{index}"
        inputs, width = widths
        self._blocks = residuals(source, name, widths, config.num_res_blocks + 1)
        self.zoom = 1
        self.reach = len(self._blocks) * Residual.reach
        if index == len(config.dim_mult) - 1:
            return
        in_time = config.temperal_downsample[-1 - index]
        self._double = Doubling(source, f"{name}.upsampler", width, width, in_time)
        self.zoom = Doubling.zoom
        self.reach += Doubling.reach
        # The shortcut spreads the input's channels over (channel, frame, row, column), and keeps one frame.
        spread = torch.arange(width * (8 if in_time else 4), device=self._double.device)
        sources = (spread // (len(spread) // inputs)).view(width, -1, 2, 2)[:, -1]
        self._sources = sources.permute(1, 2, 0).contiguous().int()

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for block in self._blocks:
            y = block(y)
        return y if self.zoom == 1 else self._double(y, x, self._sources)
