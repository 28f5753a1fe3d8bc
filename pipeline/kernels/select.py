"""Checks the operator's choices against the device. A mode that cannot run is refused, never replaced."""

import os
from dataclasses import dataclass

import torch

from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.families.qwen_image_21.config import Config, LanguageConfig, TransformerConfig
from inkmill.pipeline.kernels.plain import PlainKernels

_PRECISIONS = ("bf16", "fp32", "fp8")
_LEAST_CAPABILITY = {"bf16": (8, 0), "fp8": (8, 9)}
_FUSED_HEADS = (16, 32, 64, 128)


@dataclass(frozen=True)
class Modes:
    device: torch.device
    device_name: str
    dtype: torch.dtype  # of activations, and of every weight that is not in fp8
    precision: str
    encoder_precision: str
    kernels: PlainKernels
    encoder_kernels: PlainKernels


def choose_modes(config: Config, options: EngineOptions) -> Modes:
    # Jobs of every size would otherwise leave the allocator with blocks that fit no other.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    device = find_device(options.device)
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else "cpu"
    capability = torch.cuda.get_device_capability(device) if on_gpu else None
    precision = options.precision or ("bf16" if on_gpu else "fp32")
    encoder_precision = options.encoder_precision or ("fp32" if precision == "fp32" else "bf16")
    check_modes(options, precision, encoder_precision, name, capability)
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    if on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False
        if options.memory_gib:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, options.memory_gib * 2**30 / total), device)
    kernels = _kernels(options.kernels, config.transformer, dtype, capability)
    encoder_kernels = _encoder_kernels(config.language, kernels)
    return Modes(device, name, dtype, precision, encoder_precision, kernels, encoder_kernels)


def check_modes(
    options: EngineOptions,
    precision: str,
    encoder_precision: str,
    name: str,
    capability: tuple[int, int] | None,
) -> None:
    """`capability` is None on a CPU."""
    asked = {"--precision": precision, "--encoder-precision": encoder_precision}
    for flag, value in asked.items():
        if value not in _PRECISIONS:
            raise SetupError(f"{flag} is {value}, but should be one of {', '.join(_PRECISIONS)}.")
    if options.prefix_fp8 not in ("none", "values", "both"):
        raise SetupError(f"--prefix-fp8 is {options.prefix_fp8}, but should be none, values or both.")
    if options.prefix_fp8 != "none":
        asked["--prefix-fp8"] = "fp8"
    for flag, value in asked.items():
        least = _LEAST_CAPABILITY.get(value, (0, 0))
        if (capability or (8, 0)) < least:
            has = f"the {name} has {capability[0]}.{capability[1]}" if capability else "this is a CPU"
            raise SetupError(
                f"{flag}: {value} needs a GPU of compute capability {least[0]}.{least[1]} or more, and {has}."
            )
    if "fp32" in asked.values() and set(asked.values()) != {"fp32"}:
        raise SetupError(
            "fp32 is for the whole model or for none of it: it cannot be mixed with bf16 or fp8."
        )
    if options.offload and capability is None:
        raise SetupError("--offload moves weights off a GPU, and this is a CPU.")


def usable_kernels(
    model: TransformerConfig, dtype: torch.dtype, capability: tuple[int, int] | None
) -> list[str]:
    """Fastest first."""
    head = model.attention_head_dim
    if capability is None or dtype != torch.bfloat16 or head not in _FUSED_HEADS:
        return ["plain"]
    hopper = capability == (9, 0) and head == 128 and model.width % 256 == 0
    return ["hopper", "fused", "plain"] if hopper else ["fused", "plain"]


def _kernels(
    choice: str | None, model: TransformerConfig, dtype: torch.dtype, capability: tuple[int, int] | None
) -> PlainKernels:
    usable = usable_kernels(model, dtype, capability)
    choice = choice or usable[0]
    if choice not in usable:
        raise SetupError(
            f"--kernels is {choice}, but this device, precision and model allow {' or '.join(usable)}."
        )
    kind: type[PlainKernels] = PlainKernels
    if choice == "fused":
        from inkmill.pipeline.kernels.fused import FusedKernels as kind
    elif choice == "hopper":
        from inkmill.pipeline.kernels.hopper import HopperKernels as kind
    return kind(dtype, model.attention_head_dim, model.eps)


def _encoder_kernels(model: LanguageConfig, beside: PlainKernels) -> PlainKernels:
    """Its passes are short and never batched, so cuBLAS serves on every GPU, and pads them less."""
    shape = (beside.dtype, model.head_dim, model.rms_norm_eps, model.shared_heads)
    if beside.name == "plain" or model.head_dim not in _FUSED_HEADS:
        return PlainKernels(*shape)
    from inkmill.pipeline.kernels.fused import ATTENTION_ROWS, FusedKernels

    return FusedKernels(*shape, block_rows=ATTENTION_ROWS)


def find_device(name: str | None) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    known = ["cpu", *(f"cuda:{index}" for index in range(count))]
    wanted = {None: known[min(count, 1)], "cuda": "cuda:0"}.get(name, name)
    if wanted not in known:
        raise SetupError(f"--device is {name}, but this machine has only {', '.join(known)}.")
    return torch.device(wanted)
