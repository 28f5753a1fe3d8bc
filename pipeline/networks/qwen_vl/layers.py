"""The weights of the encoder's language layers, in the form that the kernels read."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from inkmill.pipeline.kernels.formats import Fp8Choice
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.weights.stored import Weights

LANGUAGE = "model.language_model"


@dataclass(frozen=True)
class LanguageLayer:
    attention_gain: Tensor
    qkv: Operand
    gains: Tensor  # [2, head_dim], for queries and keys
    out: Operand
    mlp_gain: Tensor
    gate_up: Operand
    down: Operand

    def fetched(self, device: torch.device) -> "LanguageLayer":
        """A copy on the device, of one whose matrices are on the host."""
        qkv, out, gate_up, down = (
            matrix._replace(data=matrix.data.to(device, non_blocking=True))
            for matrix in (self.qkv, self.out, self.gate_up, self.down)
        )
        return replace(self, qkv=qkv, out=out, gate_up=gate_up, down=down)


@dataclass(frozen=True)
class LayerLoader:
    config: Any  # transformers' Qwen3VLTextConfig
    weights: Weights
    device: torch.device
    kernels: PlainKernels
    fp8: Fp8Choice | None
    offload: bool

    def layer(self, index: int) -> LanguageLayer:
        config, at = self.config, f"{LANGUAGE}.layers.{index}"
        width, hidden, head = config.hidden_size, config.intermediate_size, config.head_dim
        queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
        gains = [self._take(f"{at}.self_attn.{side}_norm", head) for side in "qk"]
        return LanguageLayer(
            attention_gain=self._take(f"{at}.input_layernorm", width).float(),
            qkv=self._matrix(f"{at}.self_attn", width, q_proj=queries, k_proj=keys, v_proj=keys),
            gains=torch.stack(gains).float(),
            out=self._matrix(f"{at}.self_attn", queries, o_proj=width),
            mlp_gain=self._take(f"{at}.post_attention_layernorm", width).float(),
            gate_up=self._matrix(f"{at}.mlp", width, gate_proj=hidden, up_proj=hidden),
            down=self._matrix(f"{at}.mlp", hidden, down_proj=width),
        )

    def _take(self, name: str, *shape: int) -> Tensor:
        tensor = self.weights.take(f"{name}.weight", *shape).to(self.device)
        if not name.endswith(("q_proj", "k_proj", "q_norm", "k_norm")):
            return tensor
        # Qwen3 rotates each channel with the one half a head away, and the kernels rotate neighbours.
        # Queries and keys are reordered alike, which changes no score.
        return tensor.view(-1, 2, self.config.head_dim // 2, *shape[1:]).transpose(1, 2).flatten(0, 2)

    def _matrix(self, at: str, inner: int, **parts: int) -> Operand:
        """`parts` are layers that read the same input, and their columns."""
        names = {f"{at}.{part}": columns for part, columns in parts.items()}
        stacked = torch.cat([self._take(name, columns, inner) for name, columns in names.items()])
        matrix = self.kernels.matrix(stacked, bool(self.fp8 and self.fp8.allows(*names)))
        if not self.offload:
            return matrix
        # Pinned, so that a GPU can fetch it at the link's full speed.
        host = torch.empty_like(matrix.data, device="cpu", pin_memory=self.device.type == "cuda")
        return matrix._replace(data=host.copy_(matrix.data))
