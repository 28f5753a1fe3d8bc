"""Which of a checkpoint's linear layers make up each of the transformer's matrices."""

from inkmill.pipeline.families.qwen_image_21.config import TransformerConfig
from inkmill.pipeline.weights.layouts import Layout

BLOCKS = "transformer_blocks"
TIME_CHANNELS = 256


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
