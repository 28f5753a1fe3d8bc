"""The decode kernels on Hopper: short products and attention in CUDA, and the rest in Triton."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from inkmill.pipeline.kernels import cuda_driver
from inkmill.pipeline.kernels.decode.fused import FEW_ROWS, FusedDecodeKernels
from inkmill.pipeline.kernels.decode.plain import (
    Activation,
    Attention,
    Linear,
    attention_passes,
    new_output,
)
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.kernels.triton.experts import processors

OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17")
_TILE = 16
_CHUNK = 64


class _Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int = 0


class Tiling(NamedTuple):
    """A block of the product in crowd.cu. Every tiling gives the same bits."""

    rows: int
    outputs: int
    stages: int

    def blocks(self, rows: int, outputs: int) -> int:
        return -(-rows // self.rows) * (outputs // self.outputs)


TILINGS = (Tiling(64, 64, 6), Tiling(128, 128, 5))  # On an H100, three other sizes gained nothing.


def source() -> str:
    files = [Path(__file__).with_name(name).read_text() for name in ("hopper.cu", "crowd.cu")]
    return "\n".join([*files, *(f"CROWD{tuple(tiling)}" for tiling in TILINGS)])


@cache
def _tiling(rows: int, outputs: int, processors: int) -> Tiling | None:
    """The tiles with which the busiest processor fetches least. A small product needs none."""

    def fetched(tiling: Tiling) -> int:
        return -(-tiling.blocks(rows, outputs) // processors) * (tiling.rows + tiling.outputs)

    if rows <= _TILE or -(-rows // _TILE) * outputs // _TILE <= 2 * processors:
        return None
    return min((tiling for tiling in TILINGS if outputs % tiling.outputs == 0), key=fetched, default=None)


def _warps(blocks: int, shares: int, processors: int) -> int:
    """Of a block of attention: as many as leave room for all blocks at once. They do not change its bits."""
    warps = shares
    while warps > 1 and blocks * warps > 16 * processors:
        warps //= 2
    return warps


class HopperDecodeKernels(FusedDecodeKernels):
    """Each CUDA kernel is launched while the one before it still runs."""

    name = "hopper"
    overlap = True
    largest_batch = 512

    def __init__(self) -> None:
        self._module = cuda_driver.Module(cuda_driver.cached_binary(source(), OPTIONS))

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        sequences, given, channels = x.shape
        length = given - layer.reach
        outputs = len(layer.weight)
        if length > FEW_ROWS or channels % _CHUNK or outputs % _TILE:
            return super().linear(x, layer, residual)
        out = new_output(x, layer)
        rows = sequences * length
        launch = _Launch("linear", outputs // _TILE * -(-rows // _TILE), threads=256)
        if tiling := _tiling(rows, outputs, processors(x.device)):
            launch = _Launch(
                "_".join(["crowd", *map(str, tiling)]),
                tiling.blocks(rows, outputs),
                threads=2 * tiling.rows,
                shared_bytes=tiling.stages * (tiling.rows + tiling.outputs) * 2 * _CHUNK,
            )
        self._launch(
            launch,
            [
                x.contiguous(),
                layer.weight,
                layer.bias,
                None if residual is None else residual.contiguous(),
                out,
            ],
            [
                rows,
                length,
                channels,
                outputs,
                layer.taps,
                layer.dilation,
                get_args(Activation).index(layer.activation),
                layer.fp32,
            ],
            layer.norm_eps,
        )
        return out

    def attend(
        self, qkv: Tensor, shape: Attention, gains: Tensor | None, places: Places, layer: int, offset: int
    ) -> Tensor:
        if shape.head_dim not in (64, 128):
            return super().attend(qkv, shape, gains, places, layer, offset)
        sequences, length, _ = qkv.shape
        out = torch.empty(sequences, length, shape.heads * shape.head_dim, dtype=qkv.dtype, device=qkv.device)
        blocks = sequences * length * shape.heads
        shares = 16 if shape.window > 32 and length == 1 else 2
        sizes = [places.caches[0].shape[1], shape.heads, shape.key_heads, shape.window, shape.ring, shares]
        for stores, reads in attention_passes(length):
            warps = _warps(blocks, shares if reads else 1, processors(qkv.device))
            self._launch(
                _Launch(f"attend_{shape.head_dim}", blocks, 32 * warps),
                [qkv, gains, shape.frequencies, places.table, out],
                [layer, offset, length, *sizes, stores, reads],
                shape.eps,
            )
        return out

    def _launch(self, launch: _Launch, tensors: list[Tensor | None], numbers: list[int], eps: float) -> None:
        pointers = [ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]
        arguments = [*pointers, *map(ctypes.c_int, numbers), ctypes.c_float(eps)]
        self._module.launch(*launch, *arguments, overlap=self.overlap)
