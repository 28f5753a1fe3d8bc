"""Pairs each quantized matrix of a file with its scales, and refuses the formats that are not read.

No torch here.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.weights.headers import Extent, list_tensors

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
EIGHT_BITS = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "I8": "int8"}
GGUF_BLOCKS = (
    *("Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1"),
    *("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "IQ4_NL", "IQ4_XS"),
)
_ADVICE = "Use a file in fp32, bf16, fp16, fp8, int8 or GGUF."
_FORMATS = ("int8_tensorwise", "float8_e4m3fn", "float8_e5m2")
_SCALES = ("weight_scale", "scale_weight")
# They tell ComfyUI how to run a layer, and say nothing of its weights.
_MARKERS = (
    *("comfy_quant", "input_scale", "scale_input", "scaled_fp8"),
    *("comfy_attention.config", "__index_timestep_zero__"),
)
# A part of a tensor's name that gives away a format which does not declare itself.
_FOREIGN = {
    "_weight_qdata": "torchao",
    "bitsandbytes__": "bitsandbytes",
    ".wscales": "SVDQuant (Nunchaku)",
    ".qweight": "GPTQ or AWQ",
    ".weight_scale_2": "nvfp4",
    ".weight_scale_inv": "block-scaled fp8",
    ".weight_packed": "compressed-tensors",
}


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a network, and what it takes to turn its bytes into numbers."""

    name: str  # in its file
    parts: tuple[Extent, ...]  # several, if the file keeps apart what the network has as one
    axis: int = 0  # along which the parts are joined
    scale: Extent | None = None  # for the whole tensor, or for each row
    group: int = 0  # of its Hadamard rotation, if it has one

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.parts[0].shape)
        for part in self.parts[1:]:
            shape[self.axis] += part.shape[self.axis]
        return tuple(shape)

    def half(self, index: int) -> "StoredTensor":
        scale = self.scale
        if scale and scale.count > 1:
            scale = scale.half(index)
        return replace(self, parts=(self.parts[0].half(index),), scale=scale)


class _Quantization(BaseModel):
    """What ComfyUI records of one layer. Some writers put the rotation under `params`."""

    format: str = ""
    convrot: bool = False
    convrot_groupsize: int = 256
    params: "_Quantization | None" = None

    @property
    def group(self) -> int:
        if self.convrot:
            return self.convrot_groupsize
        return self.params.group if self.params else 0


def index_file(path: Path) -> dict[str, StoredTensor]:
    """Every tensor of a file, under the file's own names. Raises SetupError."""
    extents, metadata = list_tensors(path)
    layers = _quantized_layers(path, extents, metadata)
    foreign = [layer.format for layer in layers.values() if layer.format not in ("", *_FORMATS)]
    foreign += [kind for sign, kind in _FOREIGN.items() if any(sign in name for name in extents)]
    if foreign:
        raise SetupError(f"{path} is quantized as {foreign[0]}, which is not read. {_ADVICE}")
    tensors = {}
    for name, extent in extents.items():
        if name.endswith(_MARKERS + _SCALES):
            continue
        tensor = StoredTensor(name, (extent,))
        layer = name.removesuffix(".weight")
        quantization = layers.get(layer)
        if extent.dtype in EIGHT_BITS:
            scales = [extents[f"{layer}.{word}"] for word in _SCALES if f"{layer}.{word}" in extents]
            group = quantization.group if quantization else 0
            tensor = replace(tensor, scale=next(iter(scales), None), group=group)
        if fault := _fault(tensor, declared=quantization is not None):
            raise SetupError(f"The tensor {name} in {path} {fault}. {_ADVICE}")
        tensors[name] = tensor
    return tensors


def _quantized_layers(
    path: Path, extents: Mapping[str, Extent], metadata: Mapping[str, str]
) -> dict[str, _Quantization]:
    try:
        listed = json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {})
        # The header may name a layer without the prefix that its tensors have.
        prefixes = ("", "model.diffusion_model.")
        records = {prefix + layer: record for layer, record in listed.items() for prefix in prefixes}
        for name, extent in extents.items():
            if name.endswith(".comfy_quant"):
                records[name.removesuffix(".comfy_quant")] = json.loads(extent.read())
        return {layer: _Quantization.model_validate(record) for layer, record in records.items()}
    except (ValidationError, ValueError, AttributeError):
        raise SetupError(f"{path} does not say how it is quantized in a form that can be read.") from None


def _fault(tensor: StoredTensor, declared: bool) -> str | None:
    dtype = tensor.parts[0].dtype
    if dtype not in (*FLOATS, *EIGHT_BITS, *GGUF_BLOCKS):
        return f"is stored as {dtype}, which is not read"
    if dtype == "I8" and not (declared and tensor.scale):
        return "is stored as I8, but the file does not say how it was scaled and rotated"
    if tensor.scale and (tensor.scale.dtype not in FLOATS or tensor.scale.count not in (1, tensor.shape[0])):
        return "has scales for blocks, and only those for rows or for a whole matrix are read"
    if tensor.group and (tensor.group not in (4, 16, 64, 256, 1024) or tensor.shape[-1] % tensor.group):
        return f"is rotated in groups of {tensor.group}, which is not a power of 4 that divides its width"
    return None
