"""The transformer's dimensions, and which of a checkpoint's linear layers make up each of its matrices."""

from typing import Literal

from pydantic import PositiveInt

from inkmill.pipeline.networks.dit import TIME_CHANNELS
from inkmill.pipeline.networks.dit.config import BlocksConfig
from inkmill.pipeline.weights.layouts import Layout

BLOCKS = "transformer_blocks"
STREAMS = ("img", "txt")  # A lane's `stream` is an index into these.
VIEW_RESOLUTION = 384  # The encoder sees a reference at the area of a square with this side.
MODULATION_ROWS = 6  # The attention's shift, scale and gate, and then the MLP's.

_ATTENTION_LAYERS = {
    "img": (("to_q", "to_k", "to_v"), "to_out.0"),
    "txt": (("add_q_proj", "add_k_proj", "add_v_proj"), "to_add_out"),
}


class TransformerConfig(BlocksConfig):
    num_layers: PositiveInt = 60
    num_attention_heads: PositiveInt = 24
    attention_head_dim: PositiveInt = 128
    axes_dims_rope: tuple[int, int, int] = (16, 56, 56)
    in_channels: PositiveInt = 64
    joint_attention_dim: PositiveInt = 3584
    zero_cond_t: bool = False  # whether the references are modulated at t = 0
    patch_size: Literal[2] = 2
    guidance_embeds: Literal[False] = False
    use_additional_t_cond: Literal[False] = False
    use_layer3d_rope: Literal[False] = False

    @property
    def hidden(self) -> int:
        return 4 * self.width

    @property
    def stream_parameters(self) -> int:
        """The number of weights that one row passes through in the blocks."""
        return self.num_layers * self.width * (4 * self.width + 2 * self.hidden)


def matrix_layouts(config: TransformerConfig) -> dict[str, Layout]:
    """The transformer's matrices by name. Each has a bias."""
    width = config.width
    time = "time_text_embed.timestep_embedder"
    layouts = {
        "image_in": Layout(config.in_channels, {"img_in": width}),
        "text_in": Layout(config.joint_attention_dim, {"txt_in": width}),
        "time_in": Layout(TIME_CHANNELS, {f"{time}.linear_1": width}),
        "time_out": Layout(width, {f"{time}.linear_2": width}),
        "output_modulation": Layout(width, {"norm_out.linear": 2 * width}),
        "image_out": Layout(width, {"proj_out": config.in_channels}),
    }
    for index in range(config.num_layers):
        at = f"{BLOCKS}.{index}"
        for stream, (inputs, output) in _ATTENTION_LAYERS.items():
            layouts |= {
                f"{at}.{stream}.modulation": Layout(width, {f"{at}.{stream}_mod.1": MODULATION_ROWS * width}),
                f"{at}.{stream}.qkv": Layout(width, {f"{at}.attn.{layer}": width for layer in inputs}),
                f"{at}.{stream}.out": Layout(width, {f"{at}.attn.{output}": width}),
                f"{at}.{stream}.up": Layout(width, {f"{at}.{stream}_mlp.net.0.proj": config.hidden}),
                f"{at}.{stream}.down": Layout(config.hidden, {f"{at}.{stream}_mlp.net.2": width}),
            }
    return layouts
