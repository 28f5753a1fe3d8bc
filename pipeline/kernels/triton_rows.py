"""Triton kernels for what lies between the products. No row count is compiled in."""

import triton
import triton.language as tl

from inkmill.pipeline.kernels.plain import FP8_MAX

_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def _store_row(out: tl.tensor, scale_out: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    """In `out`'s type. With `scale_out`, that is fp8, and the row is scaled to fill its range."""
    if scale_out is not None:
        scale = tl.maximum(tl.max(tl.abs(values), axis=0), 1e-12) / _FP8_MAX
        tl.store(scale_out + tl.program_id(0), scale)
        values *= 1 / scale
    tl.store(out, values.to(out.dtype.element_ty), inside)


@triton.jit
def norm(
    x: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    scale_out: tl.tensor,
    eps: float,
    centred: tl.constexpr,
    scale_stride: tl.constexpr,
    block_rows: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, span)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, other=0).to(tl.float32)
    factor = tl.load(scale + row // block_rows * scale_stride + columns, inside, other=0)
    if centred:
        values = tl.where(inside, values - tl.sum(values, axis=0) / width, 0)
    normed = values * tl.rsqrt(tl.sum(values * values, axis=0) / width + eps)
    _store_row(out + row * width + columns, scale_out, normed * factor, inside)


@triton.jit
def quantize(
    x: tl.tensor, out: tl.tensor, scale_out: tl.tensor, width: tl.constexpr, span: tl.constexpr
) -> None:
    columns = tl.arange(0, span)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    _store_row(out + at, scale_out, tl.load(x + at, inside, other=0).to(tl.float32), inside)


@triton.jit(do_not_specialize=["size"])
def expand(
    data: tl.tensor, scale: tl.tensor, out: tl.tensor, size: int, width: tl.constexpr, rows: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    at, inside = row * width + tl.arange(0, width), row < size
    values = tl.load(data + at, inside).to(tl.float32) * tl.load(scale + row, inside)
    tl.store(out + at, values.to(out.dtype.element_ty), inside)


@triton.jit
def norm_rotate(
    qkv: tl.tensor,
    gains: tl.tensor,
    rotation: tl.tensor,
    eps: float,
    shared: tl.constexpr,
    heads: tl.constexpr,
    head_span: tl.constexpr,
    head_dim: tl.constexpr,
) -> None:
    """In place, for `heads` heads of one row: one of the `shared` parts of its queries, or its keys."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, channel = tl.arange(0, head_span)[:, None], tl.arange(0, head_dim)[None, :]
    at = qkv + ((row * (shared + 2) + part) * heads + head) * head_dim + channel
    values = tl.load(at, head < heads, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, axis=1) / head_dim + eps)[:, None]
    values *= tl.load(gains + part // shared * head_dim + channel)
    real, imaginary = tl.split(tl.reshape(values, (head_span, head_dim // 2, 2)))
    cos, sin = tl.split(tl.reshape(tl.load(rotation + row * head_dim + channel), (1, head_dim // 2, 2)))
    rotated = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    tl.store(at, tl.reshape(rotated, (head_span, head_dim)).to(qkv.dtype.element_ty), head < heads)


@triton.jit
def swiglu(gate_up: tl.tensor, out: tl.tensor, hidden: tl.constexpr, span: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * span + tl.arange(0, span)
    at, inside = gate_up + row * 2 * hidden + columns, columns < hidden
    gate, up = tl.load(at, inside).to(tl.float32), tl.load(at + hidden, inside).to(tl.float32)
    tl.store(out + row * hidden + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), inside)


@triton.jit
def add_gated(
    total: tl.tensor,
    update: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.constexpr,
    block_rows: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, span)
    at, inside = row * width + columns, columns < width
    factor = tl.load(gate + row // block_rows * gate_stride + columns, inside)
    values = tl.load(total + at, inside).to(tl.float32) + factor * tl.load(update + at, inside).to(tl.float32)
    tl.store(total + at, values.to(total.dtype.element_ty), inside)
