"""Qwen3-VL's vision tower, from transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import Qwen3VLConfig, Qwen3VLVisionModel

from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.timeline import upload
from inkmill.pipeline.weights.stored import Weights


@dataclass(frozen=True)
class VisionFeatures:
    """What the vision tower makes of one picture, [slots, hidden] each."""

    size: Size
    embeddings: Tensor
    deep: Sequence[Tensor]  # added after each of the language model's first layers

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes * (1 + len(self.deep))


class VisionTower:
    def __init__(self, config: Qwen3VLConfig, weights: Weights, device: torch.device) -> None:
        self._device, self._model = device, _empty_tower(config.vision_config)
        shapes = {name: empty.shape for name, empty in self._model.state_dict().items()}
        tensors = {name: weights.take(f"model.visual.{name}", *shape) for name, shape in shapes.items()}
        self._model.load_state_dict(tensors, assign=True)
        self._model.to(device)
        self._model.patch_embed = _as_linear(self._model.patch_embed.proj)

    def see(self, patches: Tensor, size: Size) -> VisionFeatures:
        grid = upload(torch.tensor([[1, *size.grid]]), self._device)
        seen = self._model(patches.to(self._model.patch_embed.weight.dtype), grid_thw=grid)
        return VisionFeatures(size, seen.pooler_output, seen.deepstack_features)


def _empty_tower(config: Any) -> Any:
    """With shapes for parameters, but real rotary buffers, which no checkpoint stores."""
    config._attn_implementation = "sdpa"

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(parameter.to("meta"), False)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return Qwen3VLVisionModel(config).eval()


def _as_linear(conv: nn.Conv3d) -> nn.Linear:
    """The patches arrive flat and do not overlap, and cuDNN is slow at this 3D convolution."""
    linear = nn.Linear(conv.weight[0].numel(), conv.out_channels, device="meta")
    linear.weight, linear.bias = nn.Parameter(conv.weight.flatten(1), False), conv.bias  # type: ignore[assignment]
    return linear
