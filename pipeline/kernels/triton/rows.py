"""Triton kernels for what lies between the products. No row count is compiled in."""

import triton
import triton.language as tl

from inkmill.pipeline.kernels.triton.overlap import follow

_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in a float's lowest bits.


@triton.jit
def _rotated(values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Take each 256 values as a 16x16 matrix, and multiply it on both sides, on the tensor cores."""
    groups: tl.constexpr = values.shape[0] // 256
    cells = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for side in tl.static_range(2):
        factor = tl.load(factors + 256 * side + cells)
        rotated = tl.dot(tl.reshape(values.to(factor.dtype), (16 * groups, 16)), factor)
        if side == 0:
            rotated = rotated.to(factor.dtype)
        values = tl.permute(tl.reshape(rotated, (groups, 16, 16)), (0, 2, 1))
    return tl.reshape(values, (256 * groups,))


@triton.jit
def _store_row(
    out: tl.tensor,
    scale_out: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    factors: tl.tensor,
    largest: tl.constexpr,
) -> None:
    """With `scale_out`, the row is scaled to fill eight bits. With `factors` too, those are int8's."""
    if factors is not None:
        values = _rotated(values, factors)
    if scale_out is not None:
        scale = tl.maximum(tl.max(tl.abs(values), axis=0), 1e-12) / largest
        if factors is not None:  # An integer cannot hold a NaN, so the scale carries it on.
            scale += 0 * tl.sum(values, axis=0)
        tl.store(scale_out + tl.program_id(0), scale)
        values *= 1 / scale
    if factors is not None:
        values = (values + _ROUNDER).to(tl.int32, bitcast=True)
    tl.store(out, values.to(out.dtype.element_ty), inside)


@triton.jit
def norm(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    scale_out: tl.tensor,
    eps: float,
    centred: tl.constexpr,
    scale_stride: tl.constexpr,
    block_rows: tl.constexpr,
    factors: tl.tensor,
    largest: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    follow(overlap)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, span)
    inside = columns < width
    in_block = row // block_rows * scale_stride + columns
    values = tl.load(x + row * width + columns, inside, other=0).to(tl.float32)
    factor = tl.load(scale + in_block, inside, other=0)
    if centred:
        values = tl.where(inside, values - tl.sum(values, axis=0) / width, 0)
    normed = values * tl.rsqrt(tl.sum(values * values, axis=0) / width + eps) * factor
    if shift is not None:
        normed += tl.load(shift + in_block, inside, other=0)
    _store_row(out + row * width + columns, scale_out, normed, inside, factors, largest)


@triton.jit
def quantize(
    x: tl.tensor,
    out: tl.tensor,
    scale_out: tl.tensor,
    factors: tl.tensor,
    largest: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    follow(overlap)
    columns = tl.arange(0, span)
    at = tl.program_id(0).to(tl.int64) * width + columns
    inside = columns < width
    _store_row(out + at, scale_out, tl.load(x + at, inside, other=0).to(tl.float32), inside, factors, largest)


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
    late_gains: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """In place, for `heads` heads of one row: one of the `shared` parts of its queries, or its keys."""
    follow(overlap)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, channel = tl.arange(0, head_span)[:, None], tl.arange(0, head_dim)[None, :]
    at = qkv + ((row * (shared + 2) + part) * heads + head) * head_dim + channel
    values = tl.load(at, head < heads, other=0).to(tl.float32)
    if gains is not None:
        values *= tl.rsqrt(tl.sum(values * values, axis=1) / head_dim + eps)[:, None]
        gain = tl.load(gains + part // shared * head_dim + channel)
        if not late_gains:
            values *= gain
    real, imaginary = tl.split(tl.reshape(values, (head_span, head_dim // 2, 2)))
    cos, sin = tl.split(tl.reshape(tl.load(rotation + row * head_dim + channel), (1, head_dim // 2, 2)))
    rotated = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    values = tl.reshape(rotated, (head_span, head_dim))
    if late_gains:
        values *= gain
    tl.store(at, values.to(qkv.dtype.element_ty), head < heads)


@triton.jit
def swiglu(gate_up: tl.tensor, out: tl.tensor, hidden: tl.constexpr, span: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * span + tl.arange(0, span)
    at, inside = gate_up + row * 2 * hidden + columns, columns < hidden
    gate, up = tl.load(at, inside).to(tl.float32), tl.load(at + hidden, inside).to(tl.float32)
    tl.store(out + row * hidden + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), inside)


@triton.jit
def gelu(x: tl.tensor, hidden: tl.constexpr, span: tl.constexpr) -> None:
    """In place. Half of one plus tanh(y) is the sigmoid of 2y."""
    columns = tl.program_id(1) * span + tl.arange(0, span)
    at = x + tl.program_id(0).to(tl.int64) * hidden + columns
    values = tl.load(at, columns < hidden).to(tl.float32)
    values *= tl.sigmoid(1.5957691216057308 * values * (1 + 0.044715 * values * values))
    tl.store(at, values.to(x.dtype.element_ty), columns < hidden)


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
