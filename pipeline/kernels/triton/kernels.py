"""Packed cuBLAS products, with Triton for attention and everything between. For any GPU from the A100 on."""

import logging
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from inkmill.pipeline.kernels.formats import Format, rotation_group
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Operand, Streams
from inkmill.pipeline.kernels.pack import BLOCK_ROWS, Pack
from inkmill.pipeline.kernels.triton import attention, int8, pixels
from inkmill.pipeline.kernels.triton.experts import FusedExperts
from inkmill.pipeline.kernels.triton.overlap import overlapping
from inkmill.pipeline.kernels.triton.rows import add_gated, expand, gelu, norm, norm_rotate, quantize, swiglu
from inkmill.pipeline.kernels.triton.tilings import Tiled
from inkmill.pipeline.weights.rotation import GROUP, hadamard

log = logging.getLogger(__name__)

ATTENTION_ROWS = 128  # for each program, so a block is a multiple of it
_PIXEL_VALUES = 4096  # for each program of the VAE's kernels
_MOMENT_PROGRAMS = 512
_MLP_VALUES = 2048  # for each program of an MLP's activation


class FusedKernels(Kernels):
    """The portable kernels. Each operation computes what its twin in `PlainKernels` defines."""

    name = "fused"
    overlap = False

    def __init__(
        self,
        dtype: torch.dtype,
        head_dim: int,
        eps: float,
        shared_heads: int = 1,
        late_gains: bool = False,
        block_rows: int = BLOCK_ROWS,
    ) -> None:
        super().__init__(dtype, head_dim, eps, shared_heads, late_gains)
        self.experts = FusedExperts(dtype, eps)
        self.block_rows = block_rows
        self.packed = True  # Whether lanes may share a product.
        self.attention = Tiled(attention.attend, attention.TILINGS)
        self._int8_product = Tiled(int8.product, int8.TILINGS)
        self._narrow_int8_product = Tiled(int8.product, int8.NARROW_TILINGS)

    def replays(self, pack: Pack) -> bool:
        return pack.replayable and (self.packed or len(pack.lanes) == 1)

    def check_products(self, matrices: Sequence[Operand], most_rows: int) -> None:
        for matrix in matrices:
            x = torch.randn(most_rows, matrix.data.shape[1], dtype=self.dtype, device=matrix.data.device)
            rows = self.operand(x, matrix.format)
            whole = self.product(rows, matrix)
            parts = (slice(count) for count in range(self.block_rows, most_rows, self.block_rows))
            if not all(torch.equal(self.product(rows, matrix, part), whole[part]) for part in parts):
                log.warning("This GPU's products round by their row count, so each image's will run apart.")
                self.packed = False
                return

    def operand(self, x: Tensor, form: Format) -> Operand:
        if form is Format.FULL:
            return Operand(x)
        out = empty_operand(x, form)
        quantize[(len(x),)](x.contiguous(), out.data, out.scale, **self._stored_row(x, form))
        return out

    def expand(self, data: Tensor, scale: Tensor, out: Tensor) -> None:
        rows = 32
        expand[(cdiv(len(data), rows),)](data, scale, out, len(data), self.head_dim, rows)

    def product(self, x: Operand, matrix: Operand, rows: slice = slice(None)) -> Tensor:
        if x.format is Format.FP8:  # The library makes its own output.
            return fp8_product(x, matrix, rows)
        out = x.data.new_empty(len(x.data[rows]), len(matrix.data), dtype=self.dtype)
        self._multiply(x, matrix, rows, out)
        return out

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        return self._norm(x, scale, shift, 0, Format.FULL, centred=True).data

    def modulate(self, x: Tensor, scale: Tensor, shift: Tensor | None, pack: Pack, form: Format) -> Operand:
        return self._norm(x, scale, shift, scale.stride(0), form, centred=True)

    def rms_norm(self, x: Tensor, gain: Tensor, pack: Pack, form: Format) -> Operand:
        return self._norm(x, gain, None, 0, form, centred=False)

    def qkv(self, x: Operand, matrices: Streams, gains: Tensor | None, pack: Pack) -> Tensor:
        qkv = self._packed_product(x, matrices, pack)
        shared = self.shared_heads
        heads = qkv.shape[1] // ((shared + 2) * self.head_dim)
        shape = (shared, heads, next_power_of_2(heads), self.head_dim, self.late_gains)
        for run in pack.runs:
            rows = qkv[run.rows]
            own_gains = None if gains is None else gains[run.first.stream]
            norm_rotate[(len(rows), shared + 1)](
                rows, own_gains, pack.rotation[run.rows], self.eps, *shape, **overlapping(self.overlap)
            )
        return qkv

    def attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        shared = self.shared_heads
        width = qkv.shape[1] // (shared + 2)
        out = qkv.new_empty(len(qkv), shared * width)
        grid = (len(qkv) // ATTENTION_ROWS, shared * width // self.head_dim)
        shape = (shared, width, self.head_dim, self.block_rows, ATTENTION_ROWS)
        self.attention.launch(grid, qkv, pack.table, out, layer, *shape)
        return out

    def swiglu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        gate_up = self._packed_product(x, matrices, pack)
        hidden = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), hidden)
        swiglu[(len(out), cdiv(hidden, _MLP_VALUES))](gate_up, out, hidden, _MLP_VALUES)
        return out

    def gelu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        out = self._packed_product(x, matrices, pack)
        hidden = out.shape[1]
        gelu[(len(out), cdiv(hidden, _MLP_VALUES))](out, hidden, _MLP_VALUES)
        return out

    def accumulate(self, total: Tensor, x: Operand, matrices: Streams, gate: Tensor, pack: Pack) -> None:
        update = self._packed_product(x, matrices, pack)
        add_gated[(len(total),)](
            total, update, gate, gate.stride(0), self.block_rows, **_whole_row(total.shape[1])
        )

    def pixel_norm(self, x: Tensor, bias: Tensor | None, gain: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        size = x[..., 0].numel()
        shape = _pixel_shape(len(gain))
        pixels.norm[(cdiv(size, shape["pixels"]),)](x.contiguous(), bias, gain, out, size, **shape)
        return out

    def pixel_sum(self, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        size = x[..., 0].numel()
        shape = _pixel_shape(len(bias))
        grid = (cdiv(size, shape["pixels"]),)
        pixels.add[grid](x.contiguous(), bias, skip.contiguous(), out, size, **shape)
        return out

    def pixel_moments(self, x: Tensor) -> Tensor:
        size = x[..., 0].numel()
        shape = _pixel_shape(x.shape[2])
        programs = min(_MOMENT_PROGRAMS, cdiv(size, shape["pixels"]))
        sums = x.new_empty(programs, 2, x.shape[2], dtype=torch.float32)
        pixels.moments[(programs,)](x.contiguous(), sums, size, **shape, num_warps=8)
        return sums.sum(dim=0, dtype=torch.float64) / size

    def pixel_silu(self, x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> None:
        size = x[..., 0].numel()
        shape = _pixel_shape(len(scale))
        pixels.silu[(cdiv(size, shape["pixels"]),)](x.contiguous(), scale, shift, out, size, **shape)

    def interleave(self, phases: Tensor, bias: Tensor, skip: Tensor | None, sources: Tensor | None) -> Tensor:
        height = phases.shape[0] - 1
        width = phases.shape[1] - 1
        out = phases.new_empty(2 * height, 2 * width, len(bias))
        shape = _pixel_shape(len(bias))
        skip_channels = 0
        if skip is not None:
            skip = skip.contiguous()
            skip_channels = skip.shape[2]
        grid = (2 * cdiv(width, shape["pixels"]), 2 * height)
        pixels.interleave[grid](phases, bias, skip, sources, out, width, skip_channels, **shape)
        return out

    def _norm(
        self, x: Tensor, scale: Tensor, shift: Tensor | None, stride: int, form: Format, centred: bool
    ) -> Operand:
        """`stride` leads from one block's scale and shift to the next block's."""
        out = empty_operand(x, form)
        settings = (self.eps, centred, stride, self.block_rows)
        norm[(len(x),)](x, scale, shift, out.data, out.scale, *settings, **self._stored_row(x, form))
        return out

    def _stored_row(self, x: Tensor, form: Format) -> dict[str, object]:
        """The arguments of a kernel that ends by storing a row in this format."""
        width = x.shape[1]
        common = {"largest": form.largest, **overlapping(self.overlap)}
        if form is not Format.INT8:
            return {"factors": None, **common, **_whole_row(width)}
        factors = _rotation_factors(rotation_group(width), x.dtype, x.device)
        return {"factors": factors, **common, **_whole_row(width, GROUP)}

    def _packed_product(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        if pack.replayable and self.packed:
            return self.product(x, matrices[0])
        y = x.data.new_empty(pack.rows, len(matrices[0].data), dtype=self.dtype)
        for run in pack.runs:
            matrix = matrices[run.first.stream]
            for rows in [run.rows] if self.packed else run.spans:
                self._multiply(x, matrix, rows, y[rows])
            for rows in run.spans:
                self.adapt(y[rows], x, run.first.update(matrix), rows)
        return y

    def _multiply(self, x: Operand, matrix: Operand, rows: slice, out: Tensor) -> None:
        left = x.data[rows]
        if x.scale is None or matrix.scale is None:
            if matrix.bias is None:
                torch.mm(left, matrix.data.T, out=out)
            else:
                torch.addmm(matrix.bias, left, matrix.data.T, out=out)
        elif x.format is Format.FP8:
            out.copy_(fp8_product(x, matrix, rows))
        else:
            columns, inner = matrix.data.shape
            kernel = self._int8_product if columns > int8.NARROW_COLUMNS else self._narrow_int8_product
            kernel.launch(
                lambda tiling: (cdiv(len(left), tiling["height"]) * cdiv(columns, tiling["breadth"]),),
                *(
                    left,
                    x.scale[rows],
                    matrix.data,
                    matrix.scale,
                    matrix.bias,
                    out,
                    len(left),
                    columns,
                    inner,
                ),
            )


def fp8_product(x: Operand, matrix: Operand, rows: slice = slice(None)) -> Tensor:
    assert x.scale is not None
    assert matrix.scale is not None
    by_row = functional.ScalingType.RowWise
    scales = (x.scale[rows, None], by_row, matrix.scale[None], by_row)
    return functional.scaled_mm(x.data[rows], matrix.data.T, *scales, bias=matrix.bias, use_fast_accum=True)


def empty_operand(like: Tensor, form: Format) -> Operand:
    if form is Format.FULL:
        return Operand(like.new_empty(like.shape))
    return Operand(
        like.new_empty(like.shape, dtype=form.dtype), like.new_empty(len(like), dtype=torch.float32)
    )


def _whole_row(width: int, least_span: int = 1) -> dict[str, int]:
    span = max(least_span, next_power_of_2(width))
    return {"width": width, "span": span, "num_warps": min(16, max(1, span // 1024))}


@cache
def _rotation_factors(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Two 16x16 matrices whose Kronecker product rotates 256 channels, `group` at a time."""
    sides = (min(group, 16), max(group // 16, 1))
    return torch.stack([torch.kron(torch.eye(16 // side), hadamard(side)) for side in sides]).to(
        device, dtype
    )


def _pixel_shape(channels: int) -> dict[str, int]:
    span = next_power_of_2(channels)
    return {"channels": channels, "span": span, "pixels": max(1, _PIXEL_VALUES // span)}
