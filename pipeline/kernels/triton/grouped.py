"""A product whose tiles of rows each have their own matrix, with the gather, SwiGLU and scatter fused in."""

import triton
import triton.language as tl

from inkmill.pipeline.kernels.triton.overlap import follow

_BAND = tl.constexpr(8)  # tiles of rows that sweep the weights together, and stay in L2


@triton.jit
def _tile(
    x: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    expert: tl.tensor,
    tile: tl.tensor,
    columns: tl.constexpr,
    inner: tl.constexpr,
    ending: tl.constexpr,
    arranged: tl.constexpr,
    breadth: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Rows `source` of `x` go to rows `target` of `out`, where that is not negative."""
    column = (tile * breadth + tl.arange(0, breadth)) % columns  # Past the edge, it reads earlier ones again.
    if ending == "swiglu":  # A gate and its value are neighbours in the tile.
        column = column % 2 * (columns // 2) + column // 2
    stored = column
    if arranged:  # See `HopperKernels.arrange`.
        stored = column // 32 * 32 + column // 2 % 4 * 8 + column // 8 % 4 * 2 + column % 2
    channel = tl.arange(0, depth)
    left = x + source[:, None].to(tl.int64) * inner + channel[None, :]
    right = weights + (expert.to(tl.int64) * columns + stored)[None, :] * inner + channel[:, None]
    exact: tl.constexpr = x.dtype.element_ty == tl.int8
    sums = tl.zeros([source.shape[0], breadth], tl.int32 if exact else tl.float32)
    for start in range(0, inner, depth):
        activations = tl.load(left + start, target[:, None] >= 0, other=0.0)
        sums = tl.dot(activations, tl.load(right + start), sums, input_precision="ieee", out_dtype=sums.dtype)

    y = sums.to(tl.float32)
    if row_scales is not None:
        y *= tl.load(row_scales + source)[:, None]
        y *= tl.load(column_scales + expert * columns + column)[None, :]
    if bias is not None:
        y += tl.load(bias + column).to(tl.float32)[None, :]
    if ending == "swiglu":
        gate, up = tl.split(tl.reshape(y, [source.shape[0], breadth // 2, 2]))
        y = gate * tl.sigmoid(gate) * up
    width: tl.constexpr = columns * y.shape[1] // breadth
    place = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    at = out + target[:, None].to(tl.int64) * width + place
    inside = (target[:, None] >= 0) & (place < width)
    if ending == "add":
        y += tl.load(at, inside).to(tl.float32)
    tl.store(at, y.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["first", "experts"])
def by_expert(
    x: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    column_scales: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    first: int,
    experts: int,
    parts_per_row: tl.constexpr,
    columns: tl.constexpr,
    inner: tl.constexpr,
    ending: tl.constexpr,
    arranged: tl.constexpr,
    span: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
    depth: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Only the device knows how many tiles there are, so each program takes several."""
    follow(overlap)
    index = tl.arange(0, span)
    ends = tl.load(starts + first + 1 + index, index < experts, other=2**30)
    begin = tl.load(starts + first)
    blocks = tl.load(starts + first + experts) - begin
    tiles: tl.constexpr = (columns + breadth - 1) // breadth
    for work in range(tl.program_id(0), blocks * tiles, tl.num_programs(0)):
        band = work // (_BAND * tiles) * _BAND
        band_height = tl.minimum(_BAND, blocks - band)
        within = work - band * tiles
        block = begin + band + within % band_height
        expert = tl.sum((ends <= block).to(tl.int32), axis=0)
        part = tl.load(order + block * height + tl.arange(0, height))
        source = tl.maximum(part, 0) // parts_per_row
        _tile(
            x, row_scales, weights, column_scales, None, out, source, part, expert, within // band_height,
            columns, inner, ending, arranged, breadth, depth,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def few_rows(
    x: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: tl.constexpr,
    inner: tl.constexpr,
    ending: tl.constexpr,
    arranged: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
    depth: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One matrix, and one tile of rows."""
    follow(overlap)
    row = tl.arange(0, height)
    _tile(
        x, row_scales, weights, column_scales, bias, out, row % rows, tl.where(row < rows, row, -1),
        tl.zeros([], tl.int32), tl.program_id(0), columns, inner, ending, arranged, breadth, depth,
    )  # fmt: skip
