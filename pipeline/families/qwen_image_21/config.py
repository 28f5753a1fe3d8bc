"""The transformer's dimensions, and which of a checkpoint's linear layers make up each of its matrices."""

from typing import Literal

from pydantic import PositiveInt

from inkmill.pipeline.networks.dit import TIME_CHANNELS
from inkmill.pipeline.networks.dit.config import BlocksConfig
from inkmill.pipeline.weights.layouts import Layout

BLOCKS = "transformer_blocks"


class TransformerConfig(BlocksConfig):
    num_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    attention_head_dim: PositiveInt = 128
    axes_dims_rope: tuple[int, int, int] = (16, 56, 56)
    in_channels: PositiveInt = 64
    mlp_ratio: PositiveInt = 3
    context_in_dim: PositiveInt = 4096
    eps: float = 1e-6
    patch_size: Literal[1] = 1
    causal_condition: Literal[True] = True  # without it the prefix would change at every step

    @property
    def hidden(self) -> int:
        return self.width * self.mlp_ratio

    @property
    def block_parameters(self) -> int:
        return self.num_layers * self.width * (4 * self.width + 3 * self.hidden)


def matrix_layouts(config: TransformerConfig) -> dict[str, Layout]:
    width, hidden, time = config.width, config.hidden, "time_text_embed.timestep_embedder"
    layouts = {
        "image_in": Layout(config.in_channels, {"img_in": width}),
        "text_in": Layout(config.context_in_dim, {"txt_in.in_layer": width}),
        "text_out": Layout(width, {"txt_in.out_layer": width}),
        "time_in": Layout(TIME_CHANNELS, {f"{time}.linear_1": width}),
        "time_out": Layout(width, {f"{time}.linear_2": width}),
        "modulation": Layout(width, {"modulation.1": 4 * width, "norm_out.linear": width}),
        "image_out": Layout(width, {"proj_out": config.in_channels}),
    }
    for at in (f"{BLOCKS}.{index}" for index in range(config.num_layers)):
        layouts |= {
            f"{at}.qkv": Layout(width, {f"{at}.attn.to_{side}": width for side in "qkv"}),
            f"{at}.out": Layout(width, {f"{at}.attn.to_out.0": width}),
            f"{at}.gate_up": Layout(
                width,
                {f"{at}.img_mlp.gate_layer": hidden, f"{at}.img_mlp.proj": hidden},
                aliases=(f"{at}.img_mlp.gate_up",),
            ),
            f"{at}.down": Layout(hidden, {f"{at}.img_mlp.out": width}),
        }
    return layouts
