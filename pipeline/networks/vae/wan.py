"""Wan's RGB autoencoder, as Qwen-Image uses it: 8 pixels to a latent, and 2x2 latents to a token."""

from itertools import pairwise

import torch
from torch import Tensor

from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.networks.vae.autoencoder import Layer, Vae
from inkmill.pipeline.networks.vae.blocks import Doubling, Halving, Head, Middle, Residual, Source, residuals
from inkmill.pipeline.networks.vae.config import WanVaeConfig
from inkmill.pipeline.weights.stored import Weights


class WanVae(Vae):
    alpha = False
    patch = 2

    def __init__(
        self, config: WanVaeConfig, weights: Weights, kernels: Kernels, device: torch.device
    ) -> None:
        super().__init__(config, device, kernels.dtype)
        source = Source(weights, kernels, has_frames=True)
        latent = config.z_dim
        widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
        self.encoder = [
            source.conv("encoder.conv_in", config.input_channels, widths[0]),
            *_down_blocks(source, config, widths),
            Middle(source, "encoder.mid_block", widths[-1]),
            Head(source, "encoder", widths[-1], 2 * latent),
            source.conv("quant_conv", 2 * latent, 2 * latent, kernel=1),
        ]

        widths = [config.base_dim * factor for factor in (config.dim_mult[-1], *config.dim_mult[::-1])]
        first, *stages = (
            _UpStage(source, config, index, pair) for index, pair in enumerate(pairwise(widths))
        )
        self.whole = [
            source.conv("post_quant_conv", latent, latent, kernel=1),
            source.conv("decoder.conv_in", latent, widths[0]),
            Middle(source, "decoder.mid_block", widths[0]),
            first,
        ]
        self.local = [*stages, Head(source, "decoder", widths[-1], config.input_channels)]
        weights.finish()


def _down_blocks(source: Source, config: WanVaeConfig, widths: list[int]) -> list[Layer]:
    """The checkpoint numbers them in one list, whatever their stage."""
    layers: list[Layer] = []
    for stage, (inputs, width) in enumerate(pairwise(widths)):
        for index in range(config.num_res_blocks):
            name = f"encoder.down_blocks.{len(layers)}"
            layers.append(Residual(source, name, width if index else inputs, width))
        if stage < len(config.temperal_downsample):
            name = f"encoder.down_blocks.{len(layers)}"
            layers.append(Halving(source, name, width, config.temperal_downsample[stage]))
    return layers


class _UpStage:
    """Every stage but the last ends by doubling the picture's sides and halving its channels."""

    def __init__(self, source: Source, config: WanVaeConfig, index: int, widths: tuple[int, int]) -> None:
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
