"""Packed cuBLAS products, with Triton for attention and everything between. For any GPU from the A100 on."""

import logging
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from inkmill.pipeline.kernels import triton_attention, triton_pixels, triton_rows
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import BLOCK_ROWS, Pack
from inkmill.pipeline.kernels.plain import FP8, PlainKernels

log = logging.getLogger(__name__)

ATTENTION_ROWS = 128  # for each program, so a block is a multiple of it
_PIXEL_VALUES = 4096  # for each program of the VAE's kernels


class FusedKernels(PlainKernels):
    name = "fused"

    def __init__(
        self,
        dtype: torch.dtype,
        head_dim: int,
        eps: float,
        shared_heads: int = 1,
        block_rows: int = BLOCK_ROWS,
    ) -> None:
        super().__init__(dtype, head_dim, eps, shared_heads)
        self.block_rows, self.packed = block_rows, True
        card: Any = torch.cuda.get_device_properties() if torch.cuda.is_available() else None
        self.tile, self.stages = attention_tiling(card.shared_memory_per_block_optin if card else 0)

    def replays(self, pack: Pack) -> bool:
        return pack.replayable and self._shares_products(pack)

    def check_products(self, matrices: list[Operand], most_rows: int) -> None:
        for matrix in matrices:
            x = torch.randn(most_rows, matrix.data.shape[1], dtype=self.dtype, device=matrix.data.device)
            rows = self.operand(x, matrix.fp8)
            whole = self.product(rows, matrix)
            parts = (slice(count) for count in range(self.block_rows, most_rows, self.block_rows))
            if not all(torch.equal(self.product(rows, matrix, part), whole[part]) for part in parts):
                log.warning("This GPU's products round by their row count, so each image's will run apart.")
                self.packed = False
                return

    def operand(self, x: Tensor, fp8: bool) -> Operand:
        if not fp8:
            return Operand(x)
        out = _empty_like(x, fp8)
        triton_rows.quantize[(len(x),)](x.contiguous(), out.data, out.scale, **_whole_row(x))
        return out

    def product(self, x: Operand, matrix: Operand, rows: slice = slice(None)) -> Tensor:
        if x.scale is None or matrix.scale is None or not x.data.is_cuda:
            return super().product(x, matrix, rows)
        scales = x.scale[rows, None], matrix.scale[None]
        return torch._scaled_mm(
            x.data[rows], matrix.data.T, *scales, out_dtype=self.dtype, use_fast_accum=True
        )

    def modulate(self, x: Tensor, scale: Tensor, pack: Pack, fp8: bool) -> Operand:
        return self._norm(x, scale, scale.stride(0), fp8, centred=True)

    def rms_norm(self, x: Tensor, gain: Tensor, pack: Pack, fp8: bool) -> Operand:
        return self._norm(x, gain, 0, fp8, centred=False)

    def qkv(self, x: Operand, matrix: Operand, gains: Tensor, pack: Pack) -> Tensor:
        qkv = self._packed_product(x, matrix, pack)
        shared = self.shared_heads
        heads = qkv.shape[1] // ((shared + 2) * self.head_dim)
        triton_rows.norm_rotate[(len(qkv), shared + 1)](
            qkv, gains, pack.rotation, self.eps, shared, heads, next_power_of_2(heads), self.head_dim
        )
        return qkv

    def attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        shared, width = self.shared_heads, qkv.shape[1] // (self.shared_heads + 2)
        out = qkv.new_empty(len(qkv), shared * width)
        triton_attention.attend[(len(qkv) // ATTENTION_ROWS, shared * width // self.head_dim)](
            qkv, pack.table, out, layer, shared, width, self.head_dim, self.block_rows, ATTENTION_ROWS,
            self.tile, num_warps=8, num_stages=self.stages,
        )  # fmt: skip
        return out

    def swiglu(self, x: Operand, matrix: Operand, pack: Pack) -> Tensor:
        gate_up = self._packed_product(x, matrix, pack)
        rows, hidden, span = len(gate_up), gate_up.shape[1] // 2, 2048
        out = gate_up.new_empty(rows, hidden)
        triton_rows.swiglu[(rows, cdiv(hidden, span))](gate_up, out, hidden, span)
        return out

    def accumulate(self, total: Tensor, x: Operand, matrix: Operand, gate: Tensor, pack: Pack) -> None:
        update = self._packed_product(x, matrix, pack)
        triton_rows.add_gated[(len(total),)](
            total, update, gate, gate.stride(0), self.block_rows, **_whole_row(total)
        )

    def expand(self, data: Tensor, scale: Tensor, out: Tensor) -> None:
        rows = 32
        triton_rows.expand[(cdiv(len(data), rows),)](data, scale, out, len(data), self.head_dim, rows)

    def pixel_norm(self, x: Tensor, bias: Tensor | None, gain: Tensor) -> Tensor:
        out, size, shape = x.new_empty(x.shape), x[..., 0].numel(), _pixel_shape(len(gain))
        triton_pixels.norm[(cdiv(size, shape["pixels"]),)](x.contiguous(), bias, gain, out, size, **shape)
        return out

    def pixel_sum(self, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        out, size, shape = x.new_empty(x.shape), x[..., 0].numel(), _pixel_shape(len(bias))
        triton_pixels.add[(cdiv(size, shape["pixels"]),)](
            x.contiguous(), bias, skip.contiguous(), out, size, **shape
        )
        return out

    def interleave(self, phases: Tensor, bias: Tensor, skip: Tensor, sources: Tensor) -> Tensor:
        (height, width, skip_channels), shape = skip.shape, _pixel_shape(len(bias))
        out = skip.new_empty(2 * height, 2 * width, len(bias))
        triton_pixels.interleave[(2 * cdiv(width, shape["pixels"]), 2 * height)](
            phases, bias, skip.contiguous(), sources, out, width, skip_channels, **shape
        )
        return out

    def _norm(self, x: Tensor, scale: Tensor, scale_stride: int, fp8: bool, centred: bool) -> Operand:
        out = _empty_like(x, fp8)
        triton_rows.norm[(len(x),)](
            x, scale, out.data, out.scale, self.eps, centred, scale_stride, self.block_rows, **_whole_row(x)
        )
        return out

    def _shares_products(self, pack: Pack) -> bool:
        return self.packed or len(pack.lanes) == 1

    def _packed_product(self, x: Operand, matrix: Operand, pack: Pack) -> Tensor:
        spans = pack.padded_spans
        y = (
            self.product(x, matrix)
            if self._shares_products(pack)
            else torch.cat([self.product(x, matrix, rows) for rows in spans])
        )
        for lane, rows in zip(pack.lanes, spans, strict=True):
            self.adapt(y[rows], x, lane.update(matrix), rows)
        return y


def attention_tiling(shared_bytes: int) -> tuple[int, int]:
    """Keys a tile, and pipeline stages. An H100 has 227 KiB of shared memory, an A100 163, the rest 99."""
    return (128, 3) if shared_bytes > 225 * 2**10 else (64, 3) if shared_bytes > 2**17 else (64, 2)


def _empty_like(x: Tensor, fp8: bool) -> Operand:
    if not fp8:
        return Operand(x.new_empty(x.shape))
    return Operand(x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), dtype=torch.float32))


def _whole_row(x: Tensor) -> dict[str, int]:
    span = next_power_of_2(x.shape[1])
    return {"width": x.shape[1], "span": span, "num_warps": min(16, max(1, span // 1024))}


def _pixel_shape(channels: int) -> dict[str, int]:
    span = next_power_of_2(channels)
    return {"channels": channels, "span": span, "pixels": max(1, _PIXEL_VALUES // span)}
