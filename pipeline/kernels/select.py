"""Checks the operator's choices against the device. A mode that cannot run is refused, never replaced."""

import os
from dataclasses import dataclass

import torch

from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.plain import PlainKernels

_PRECISIONS = ("bf16", "fp32", "fp8", "int8")
_LEAST_CAPABILITY = {"bf16": (8, 0), "int8": (8, 0), "fp8": (8, 9)}
_FUSED_HEADS = (16, 32, 64, 128)

Capability = tuple[int, int] | None  # A CPU has none.


@dataclass(frozen=True)
class DeviceSetup:
    """The device and the precisions that a model runs in, with every default filled in."""

    device: torch.device
    device_name: str
    capability: Capability
    dtype: torch.dtype  # of activations, and of every weight that is not in eight bits
    precision: str
    encoder_precision: str
    kernel_set: str | None  # if the operator named one

    @property
    def format(self) -> Format:
        return Format.named(self.precision)

    @property
    def encoder_format(self) -> Format:
        return Format.named(self.encoder_precision)

    def kernels(
        self, head_dim: int, width: int, eps: float, shared_heads: int = 1, late_gains: bool = False
    ) -> Kernels:
        """The fastest set for a transformer of this shape, unless the operator named another."""
        usable = usable_kernels(head_dim, width, self.dtype, self.capability)
        choice = self.kernel_set or usable[0]
        if choice not in usable:
            raise SetupError(
                f"--kernels is {choice}, but this device, precision and model allow {' or '.join(usable)}."
            )
        shape = (self.dtype, head_dim, eps, shared_heads, late_gains)
        if choice == "fused":
            from inkmill.pipeline.kernels.triton.kernels import FusedKernels

            return FusedKernels(*shape)
        if choice == "hopper":
            from inkmill.pipeline.kernels.hopper.kernels import HopperKernels

            return HopperKernels(*shape)
        return PlainKernels(*shape)

    def encoder_kernels(self, head_dim: int, eps: float, shared_heads: int) -> Kernels:
        """An encoder's passes are short and never batched, so cuBLAS serves, and pads them less."""
        shape = (self.dtype, head_dim, eps, shared_heads)
        if self.kernel_set == "plain" or "fused" not in usable_kernels(
            head_dim, 0, self.dtype, self.capability
        ):
            return PlainKernels(*shape)
        from inkmill.pipeline.kernels.triton.kernels import ATTENTION_ROWS, FusedKernels

        return FusedKernels(*shape, block_rows=ATTENTION_ROWS)


def few_row_kernels(kernels: Kernels) -> Kernels:
    """The set that takes a few texts' next tokens through the matrices of `kernels`."""
    if isinstance(kernels, PlainKernels):
        return kernels
    from inkmill.pipeline.kernels.triton.few_rows import FewRowKernels

    return FewRowKernels(kernels)


def choose_setup(options: EngineOptions) -> DeviceSetup:
    """Check the options, and set torch up for them. Raises SetupError."""
    # Jobs of every size would otherwise leave the allocator with blocks that fit no other.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    device = find_device(options.device)
    name = "cpu"
    capability = None
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        capability = torch.cuda.get_device_capability(device)
    in_fp32 = capability is None and options.encoder_precision != "int8"
    precision = options.precision or ("fp32" if in_fp32 else "bf16")
    encoder_precision = options.encoder_precision or ("fp32" if precision == "fp32" else "bf16")
    check_modes(options, precision, encoder_precision, name, capability)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False
        if options.memory_gib:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, options.memory_gib * 2**30 / total), device)
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    return DeviceSetup(device, name, capability, dtype, precision, encoder_precision, options.kernels)


def check_modes(
    options: EngineOptions, precision: str, encoder_precision: str, name: str, capability: Capability
) -> None:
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
            "fp32 is for the whole model or for none of it: it cannot be mixed with bf16, fp8 or int8."
        )
    if options.offload and capability is None:
        raise SetupError("--offload moves weights off a GPU, and this is a CPU.")


def usable_kernels(head_dim: int, width: int, dtype: torch.dtype, capability: Capability) -> list[str]:
    """The names of the sets that can run a transformer of this shape, the fastest first."""
    if capability is None or dtype != torch.bfloat16 or head_dim not in _FUSED_HEADS:
        return ["plain"]
    if capability == (9, 0) and head_dim == 128 and width % 256 == 0:
        return ["hopper", "fused", "plain"]
    return ["fused", "plain"]


def find_device(name: str | None) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    known = ["cpu", *(f"cuda:{index}" for index in range(count))]
    wanted = {None: known[min(count, 1)], "cuda": "cuda:0"}.get(name, name)
    if wanted not in known:
        raise SetupError(f"--device is {name}, but this machine has only {', '.join(known)}.")
    return torch.device(wanted)
