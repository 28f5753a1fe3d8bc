"""A product of two int8 matrices, for any GPU from the A100 on. Its sums are exact, in any order."""

import triton
import triton.language as tl

TILINGS = [
    {"height": 128, "breadth": 256, "depth": 128, "num_stages": 4, "num_warps": 8},
    {"height": 128, "breadth": 256, "depth": 128, "num_stages": 3, "num_warps": 8},
    {"height": 128, "breadth": 128, "depth": 64, "num_stages": 4, "num_warps": 4},
]
# An adapter's first product has few columns, so it needs low tiles to fill the GPU.
NARROW_COLUMNS = 256
NARROW_TILINGS = [{"height": 32, "breadth": 64, "depth": 256, "num_stages": 4, "num_warps": 4}]

_BAND = tl.constexpr(16)  # tiles of rows that sweep the weights together, and stay in L2


@triton.jit(do_not_specialize=["rows"])
def product(
    x: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: tl.constexpr,
    inner: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    in_band: tl.constexpr = _BAND * ((columns + breadth - 1) // breadth)
    first = tl.program_id(0) // in_band * _BAND
    band_height = tl.minimum(_BAND, tl.cdiv(rows, height) - first)
    place = tl.program_id(0) % in_band
    row = (first + place % band_height) * height + tl.arange(0, height)
    column = place // band_height * breadth + tl.arange(0, breadth)

    # Past an edge, a tile reads earlier rows or columns again, and stores nothing.
    read_row = row % rows
    read_column = column % columns
    channel = tl.arange(0, depth)
    left = x + read_row[:, None].to(tl.int64) * inner + channel[None, :]
    right = weights + read_column[None, :] * inner + channel[:, None]
    sums = tl.zeros((height, breadth), tl.int32)
    for start in range(0, inner, depth):
        if inner % depth == 0:
            activations = tl.load(left)
            factors = tl.load(right)
        else:
            activations = tl.load(left, channel[None, :] < inner - start, other=0)
            factors = tl.load(right, channel[:, None] < inner - start, other=0)
        sums = tl.dot(activations, factors, sums, out_dtype=tl.int32)
        left += depth
        right += depth

    y = sums.to(tl.float32) * tl.load(row_scales + read_row)[:, None]
    y *= tl.load(column_scales + read_column)[None, :]
    if bias is not None:
        y += tl.load(bias + read_column).to(tl.float32)[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    tl.store(out + row[:, None].to(tl.int64) * columns + column[None, :], y.to(out.dtype.element_ty), inside)
