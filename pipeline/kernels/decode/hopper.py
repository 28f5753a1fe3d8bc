"""The decode kernels on Hopper: short products and attention in CUDA, and the rest in Triton."""

import ctypes
from pathlib import Path
from typing import get_args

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

OPTIONS = ("--gpu-architecture=sm_90", "--std=c++17")
_TILE = 16
_STEP = 32


def source() -> str:
    return Path(__file__).with_suffix(".cu").read_text()


class HopperDecodeKernels(FusedDecodeKernels):
    """Each CUDA kernel is launched while the one before it still runs."""

    name = "hopper"
    overlap = True

    def __init__(self) -> None:
        self._module = cuda_driver.Module(cuda_driver.cached_binary(source(), OPTIONS))

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        sequences, given, channels = x.shape
        length = given - layer.reach
        outputs = len(layer.weight)
        if length > FEW_ROWS or channels % _STEP or outputs % _TILE:
            return super().linear(x, layer, residual)
        out = new_output(x, layer)
        rows = sequences * length
        self._launch(
            "linear",
            outputs // _TILE * -(-rows // _TILE),
            256,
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
        warps = 16 if shape.window > 32 and length <= FEW_ROWS else 4
        sizes = [places.caches[0].shape[1], shape.heads, shape.key_heads, shape.window, shape.ring]
        for stores, reads in attention_passes(length):
            self._launch(
                f"attend_{shape.head_dim}",
                sequences * length * shape.heads,
                32 * warps,
                [qkv, gains, shape.frequencies, places.table, out],
                [layer, offset, length, *sizes, stores, reads],
                shape.eps,
            )
        return out

    def _launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        tensors: list[Tensor | None],
        numbers: list[int],
        eps: float,
    ) -> None:
        pointers = [ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]
        arguments = [*pointers, *map(ctypes.c_int, numbers), ctypes.c_float(eps)]
        self._module.launch(name, blocks, threads, 0, *arguments, overlap=self.overlap)
