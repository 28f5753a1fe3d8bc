"""Compiles and loads the .cu files beside this one."""

from functools import cache
from pathlib import Path

from torch import Tensor

from inkmill.pipeline.kernels.cuda_driver import Module, cached_binary
from inkmill.pipeline.kernels.formats import Format

OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17")
THREADS = 384
SHARED_BYTES = 12 * 128 * 128 + 128  # the rings' tiles, and their barriers
_NEEDS = {"products": ["sums", "epilogues"], "experts": ["sums"]}


def source(part: str, form: Format = Format.FULL) -> str:
    """The code of one module: the attention, int8's rounding, or some products in one number format."""
    names = ["common", *_NEEDS.get(part, ()), part]
    files = [Path(__file__).with_name(f"{name}.cu").read_text() for name in names]
    return "\n".join([f"#define CHOSEN_FORMAT {form.name}", *files])


@cache
def module(part: str, form: Format = Format.FULL) -> Module:
    """A process uses one device, so it loads each module once."""
    return Module(cached_binary(source(part, form), OPTIONS))


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """For a ctypes structure that mirrors one in the kernels."""
    return [(name, kind) for name in names.split()]


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
