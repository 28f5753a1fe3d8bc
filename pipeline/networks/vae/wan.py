"""Wan's RGB autoencoder, as Qwen-Image uses it: 8 pixels to a latent, and 2x2 latents to a token."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from inkmill.pipeline.networks.vae.autoencoder import Layer, StripVae
from inkmill.pipeline.networks.vae.blocks import Doubling, Halving, Residual, RowLocal, Source, residuals
from inkmill.pipeline.networks.vae.config import VaeConfig


class WanVae(StripVae):
    alpha = False
    patch = 2
    has_frames = True

    def down_stages(self, source: Source, widths: Sequence[int]) -> list[Layer]:
        """The checkpoint numbers their layers in one list, whatever the stage."""
        config = self.config
        layers: list[Layer] = []
        for stage, (inputs, width) in enumerate(pairwise(widths)):
            for index in range(config.num_res_blocks):
                name = f"encoder.down_blocks.{len(layers)}"
                layers.append(Residual(source, name, width if index else inputs, width))
            if stage < len(config.temperal_downsample):
                name = f"encoder.down_blocks.{len(layers)}"
                layers.append(Halving(source, name, width, config.temperal_downsample[stage]))
        return layers

    def up_stages(self, source: Source, widths: Sequence[int]) -> list[RowLocal]:
        return [_UpStage(source, self.config, index, pair) for index, pair in enumerate(pairwise(widths))]


class _UpStage:
    """Every stage but the last ends by doubling the picture's sides and halving its channels."""

    def __init__(self, source: Source, config: VaeConfig, index: int, widths: tuple[int, int]) -> None:
        name = f"decoder.up_blocks.{index}"
        inputs, width = widths
        blocks = config.num_res_blocks + 1
        self._layers: list[Layer] = [
            *residuals(source, name, (inputs // 2 if index else inputs, width), blocks)
        ]
        self.zoom = 1
        self.reach = blocks * Residual.reach
        if index < len(config.temperal_downsample):
            in_time = config.temperal_downsample[-1 - index]
            self._layers.append(Doubling(source, f"{name}.upsamplers.0", width, width // 2, in_time))
            self.zoom = Doubling.zoom
            self.reach += Doubling.reach

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self._layers:
            x = layer(x)
        return x
