"""The weights of the encoder's language layers, in the form that the kernels read."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.networks.matrices import MatrixLoader, fetched, on_host
from inkmill.pipeline.networks.qwen_vl.config import EncoderConfig, Qwen3Config
from inkmill.pipeline.weights.layouts import Layout


@dataclass(frozen=True)
class LanguageLayer:
    attention_gain: Tensor
    gains: Tensor | None  # [1, 2, head_dim], if queries and keys are normed
    mlp_gain: Tensor
    matrices: list[Operand]  # qkv, out, gate_up and down

    def on_host(self) -> "LanguageLayer":
        return replace(self, matrices=[on_host(matrix) for matrix in self.matrices])

    def fetched(self, device: torch.device) -> "LanguageLayer":
        return replace(self, matrices=[fetched(matrix, device) for matrix in self.matrices])


def language_prefix(config: EncoderConfig) -> str:
    """How the names of the language model's tensors begin, in the published checkpoints."""
    return "model.language_model" if isinstance(config, Qwen3Config) else "model"


def load_layer(config: EncoderConfig, loader: MatrixLoader, index: int) -> LanguageLayer:
    text = config.text_config
    at = f"{language_prefix(config)}.layers.{index}"
    width = text.hidden_size
    hidden = text.intermediate_size
    queries = text.head_dim * text.num_attention_heads

    def neighbours_rotate(layer: str, rows: Tensor) -> Tensor:
        # Qwen rotates each channel with the one half a head away, and the kernels rotate neighbours.
        # Queries and keys are reordered alike, which changes no score.
        if not layer.endswith(("q_proj", "k_proj", "q_norm", "k_norm")):
            return rows
        return rows.view(-1, 2, text.head_dim // 2, *rows.shape[1:]).transpose(1, 2).flatten(0, 2)

    loader = replace(loader, reorder=neighbours_rotate)

    def matrix(module: str, inner: int, biased: bool = False, **parts: int) -> Operand:
        layout = Layout(inner, {f"{at}.{module}.{part}": columns for part, columns in parts.items()})
        return loader.streams({"": layout}, biased)[0]

    gains = None
    if isinstance(config, Qwen3Config):
        sides = [loader.vector(f"{at}.self_attn.{side}_norm.weight", text.head_dim) for side in "qk"]
        gains = torch.stack(sides).float()[None]
    return LanguageLayer(
        attention_gain=loader.vector(f"{at}.input_layernorm.weight", width).float(),
        gains=gains,
        mlp_gain=loader.vector(f"{at}.post_attention_layernorm.weight", width).float(),
        matrices=[
            matrix(
                "self_attn",
                width,
                gains is None,
                q_proj=queries,
                k_proj=text.key_width,
                v_proj=text.key_width,
            ),
            matrix("self_attn", queries, o_proj=width),
            matrix("mlp", width, gate_proj=hidden, up_proj=hidden),
            matrix("mlp", hidden, down_proj=width),
        ],
    )
