"""Reads LoRA files, as PEFT, DiffSynth, ComfyUI and kohya each spell them, into one adapter."""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from inkmill.pipeline.diffusion.request import Lora
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import LoraStore
from inkmill.pipeline.kernels.operands import Adapter, Operand, Update
from inkmill.pipeline.weights.layouts import Layout

RANK_STEP = 64  # what the tensor cores take at a time
_KEY = re.compile(
    r"(?:base_model\.model\.|transformer\.|(?:model\.)?diffusion_model\.|lora_unet_|lora_transformer_)?"
    r"(?P<layer>.+)\.(?:lora[_.](?P<factor>A|B|down|up)(?:\.default)?\.weight|alpha)"
)
_ROLES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}


class _Target(NamedTuple):
    """Where a layer's columns lie in one of the transformer's matrices."""

    matrix: str
    columns: slice


class _Piece(NamedTuple):
    target: _Target
    down: Tensor
    up: Tensor


class Adapters:
    def __init__(self, layouts: Mapping[str, Layout], dtype: torch.dtype, store: LoraStore | None) -> None:
        self._layouts, self._dtype, self._store = layouts, dtype, store
        self._targets: dict[str, _Target] = {}
        for matrix, layout in self._layouts.items():
            start = 0
            for layer, columns in layout.parts.items():
                self._targets[_flat(layer)] = _Target(matrix, slice(start, start + columns))
                start += columns
            for alias in layout.aliases:
                self._targets[_flat(alias)] = _Target(matrix, slice(0, start))
        self._combined = lru_cache(maxsize=4)(self._combine)

    def load(self, loras: Sequence[Lora]) -> Adapter | None:
        """On the host. Raises InputError."""
        versions = self._store.versions() if self._store and loras else {}
        if not any(lora.scale for lora in loras):
            return None
        return self._combined(tuple((lora, versions.get(lora.name)) for lora in loras))

    def _combine(self, chosen: tuple[tuple[Lora, float | None], ...]) -> Adapter:
        digest, pieces = hashlib.sha256(), defaultdict(list)
        for index, (lora, _) in enumerate(chosen):
            param = f"input.loras[{index}].name"
            if not self._store or (data := self._store.read(lora.name)) is None:
                raise InputError(f"{param} is {lora.name}, which this worker's --loras lacks.", param=param)
            digest.update(hashlib.sha256(data).digest() + lora.scale.hex().encode())
            try:
                for piece in self._read(data, lora.scale):
                    pieces[piece.target.matrix].append(piece)
            except (ValueError, SafetensorError) as error:
                message = f"The LoRA {lora.name} cannot be used: {error}."
                raise InputError(message, param=param, code="invalid_lora") from None
        return Adapter(
            digest.digest(), {matrix: self._stack(matrix, parts) for matrix, parts in pieces.items()}
        )

    def _read(self, data: bytes, scale: float) -> Iterator[_Piece]:
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in sorted(load(data).items()):
            if not (match := _KEY.fullmatch(key)) or _flat(match["layer"]) not in self._targets:
                raise ValueError(f"its key {key} matches no layer of this model's transformer")
            layers[match["layer"]][_ROLES[match["factor"]]] = tensor.float()
        if not layers:
            raise ValueError("it holds no tensors")
        peft = _peft_settings(data)
        for layer, found in layers.items():
            target = self._targets[_flat(layer)]
            if "down" not in found or "up" not in found:
                raise ValueError(f"{layer} has only one of its two factors")
            down, up, rank = found["down"], found["up"], max([1, *found["down"].shape[:1]])
            wanted = (
                [rank, self._layouts[target.matrix].inner],
                [target.columns.stop - target.columns.start, rank],
            )
            if (shapes := (list(down.shape), list(up.shape))) != wanted:
                raise ValueError(f"{layer} has factors of shapes {shapes}, where this model needs {wanted}")
            strength = (
                float(found["alpha"].sum()) / rank if "alpha" in found else _peft_strength(peft, layer, rank)
            )
            yield _Piece(target, down, up * (scale * strength))

    def _stack(self, matrix: str, pieces: Sequence[_Piece]) -> Update:
        """Side by side along the rank, each reaching only its own columns."""
        layout = self._layouts[matrix]
        rank = math.ceil(sum(len(piece.down) for piece in pieces) / RANK_STEP) * RANK_STEP
        down = torch.zeros(rank, layout.inner, dtype=self._dtype)
        up, start = torch.zeros(sum(layout.parts.values()), rank, dtype=self._dtype), 0
        for piece in pieces:
            ranks = slice(start, start := start + len(piece.down))
            down[ranks], up[piece.target.columns, ranks] = piece.down, piece.up
        return Update(Operand(down), up)


def _flat(layer: str) -> str:
    """kohya writes a layer's dots as underscores."""
    return layer.replace(".", "_")


def _peft_settings(data: bytes) -> dict[str, Any]:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    settings = json.loads((header.get("__metadata__") or {}).get("lora_adapter_metadata", "{}"))
    return {key.removeprefix("transformer."): value for key, value in settings.items()}


def _peft_strength(settings: Mapping[str, Any], layer: str, rank: int) -> float:
    if settings.get("lora_alpha") is None:
        return 1.0
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    return float(next(own, settings["lora_alpha"])) / (
        math.sqrt(rank) if settings.get("use_rslora") else rank
    )
