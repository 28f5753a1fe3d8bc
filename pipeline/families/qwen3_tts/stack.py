"""The transformer layers that the talker, its code predictor and the vocoder each have a stack of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inkmill.pipeline.families.qwen3_tts.config import StackConfig, VocoderConfig
from inkmill.pipeline.kernels.speech import Attention, Linear, Places, SpeechKernels, rotary_frequencies
from inkmill.pipeline.weights.stored import Weights


@dataclass(frozen=True)
class _Layer:
    qkv: Linear
    gains: Tensor | None  # [2, head_dim], for queries and keys
    out: Linear
    gate_up: Linear
    down: Linear


class Stack:
    """Each norm's gain is multiplied into the matrix that follows it, so a layer is five operations."""

    def __init__(
        self, config: StackConfig, weights: Weights, at: str, kernels: SpeechKernels, window: int, ring: int
    ) -> None:
        self._config = config
        self._kernels = kernels
        self._layers = [
            self._load(weights, f"{at}.layers.{index}") for index in range(config.num_hidden_layers)
        ]
        self._final_gain = weights.take(f"{at}.norm.weight", config.hidden_size)
        self._attention = Attention(
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head,
            rotary_frequencies(config.rope_theta, config.head).to(self._final_gain.device),
            config.rms_norm_eps,
            window,
            ring,
        )

    def __call__(self, x: Tensor, places: Places, offset: int = 0) -> Tensor:
        """The last layer's output, before the final norm, which belongs to `head`."""
        kernels = self._kernels
        for index, layer in enumerate(self._layers):
            qkv = kernels.linear(x, layer.qkv)
            attended = kernels.attend(qkv, self._attention, layer.gains, places, index, offset)
            x = kernels.linear(attended, layer.out, residual=x)
            x = kernels.linear(kernels.linear(x, layer.gate_up), layer.down, residual=x)
        return x

    def head(self, weight: Tensor, bias: Tensor | None = None, fp32: bool = False) -> Linear:
        """The final norm, and then a product."""
        return Linear(weight * self._final_gain, bias, norm_eps=self._config.rms_norm_eps, fp32=fp32)

    def new_cache(self, positions: int) -> Tensor:
        return self._final_gain.new_empty(positions, *self._config.cache_row)

    def _load(self, weights: Weights, at: str) -> _Layer:
        config = self._config
        width = config.hidden_size
        hidden = config.intermediate_size
        queries = config.head * config.num_attention_heads
        keys = config.head * config.num_key_value_heads

        def take(name: str, *shape: int) -> Tensor:
            return weights.take(f"{at}.{name}.weight", *shape)

        sides = {"q": queries, "k": keys, "v": keys}
        qkv = torch.cat([take(f"self_attn.{side}_proj", rows, width) for side, rows in sides.items()])
        out = take("self_attn.o_proj", width, queries)
        gate_up = torch.stack([take(f"mlp.{side}_proj", hidden, width) for side in ("gate", "up")], dim=1)
        down = take("mlp.down_proj", width, hidden)
        gains = None
        if isinstance(config, VocoderConfig):
            out = out * weights.take(f"{at}.self_attn_layer_scale.scale", width)[:, None]
            down = down * weights.take(f"{at}.mlp_layer_scale.scale", width)[:, None]
        else:
            gains = torch.stack([take(f"self_attn.{side}_norm", config.head) for side in "qk"])
        qkv = qkv * take("input_layernorm", width)
        gate_up = gate_up.flatten(0, 1) * take("post_attention_layernorm", width)
        eps = config.rms_norm_eps
        return _Layer(
            Linear(qkv, norm_eps=eps),
            gains,
            Linear(out),
            Linear(gate_up, norm_eps=eps, activation="swiglu"),
            Linear(down),
        )


def take_linear(weights: Weights, name: str, inputs: int, outputs: int) -> Linear:
    return Linear(weights.take(f"{name}.weight", outputs, inputs), weights.take(f"{name}.bias", outputs))


class Codebooks:
    """One table of vectors for each code of a frame."""

    def __init__(self, tables: list[Tensor]) -> None:
        self._table = torch.cat(tables)
        sizes = torch.tensor([len(table) for table in tables], device=self._table.device)
        self._starts = sizes.cumsum(0) - sizes
        self._last_codes = sizes - 1
        self.first = self._table[: len(tables[0])]

    def __call__(self, codes: Tensor) -> Tensor:
        """The sum of each frame's vectors. A code past the end of its table counts as the last."""
        rows = (codes.minimum(self._last_codes) + self._starts).flatten(0, -2)
        summed = torch.nn.functional.embedding_bag(rows, self._table, mode="sum")
        return summed.view(*codes.shape[:-1], -1)
