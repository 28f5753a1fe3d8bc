"""Triton kernels that choose each row's experts, sort the parts by expert, and add them up again."""

import triton
import triton.language as tl

from inkmill.pipeline.kernels import pack
from inkmill.pipeline.kernels.triton.overlap import follow

_TABLE_WIDTH = tl.constexpr(pack.TABLE_WIDTH)


@triton.jit(do_not_specialize=["rows"])
def score(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: int,
    eps: float,
    experts: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """A tile has `breadth` columns, which are the two terms of half as many experts."""
    row = tl.program_id(0) * height + tl.arange(0, height)
    term = tl.program_id(1) * breadth + tl.arange(0, breadth)
    channel = tl.arange(0, depth)
    left = x + (row % rows)[:, None].to(tl.int64) * width + channel[None, :]
    right = weights + (term % (2 * experts))[None, :] * width + channel[:, None]
    squares = tl.zeros([height, depth], tl.float32)
    for start in tl.static_range(0, width, depth):
        values = tl.load(left + start).to(tl.float32)
        squares += values * values
    norm = tl.rsqrt(tl.sum(squares, axis=1) / width + eps)
    sums = tl.zeros([height, breadth], tl.float32)
    for start in range(0, width, depth):
        sums = tl.dot(tl.load(left + start), tl.load(right + start), sums, input_precision="ieee")
    logits = tl.sum(tl.reshape(sums, [height, breadth // 2, 2]), axis=2) * norm[:, None]
    expert = tl.program_id(1) * (breadth // 2) + tl.arange(0, breadth // 2)[None, :]
    tl.store(out + row[:, None] * experts + expert, logits, (row[:, None] < rows) & (expert < experts))


@triton.jit
def score_one(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    eps: float,
    width: tl.constexpr,
    span: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One expert of one row, so that a few rows still occupy many processors."""
    follow(overlap)
    expert = tl.program_id(0)
    channel = tl.arange(0, span)
    values = tl.load(x + tl.program_id(1) * width + channel, channel < width, other=0).to(tl.float32)
    terms = weights + expert * 2 * width + channel
    weight = tl.load(terms, channel < width, other=0).to(tl.float32)
    weight += tl.load(terms + width, channel < width, other=0).to(tl.float32)
    logit = tl.sum(values * weight, axis=0) * tl.rsqrt(tl.sum(values * values, axis=0) / width + eps)
    tl.store(out + tl.program_id(1) * tl.num_programs(0) + expert, logit)


@triton.jit(do_not_specialize=["rows", "block_rows"])
def choose(
    logits: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    rows: int,
    block_rows: int,
    routed: tl.constexpr,
    top_k: tl.constexpr,
    shared: tl.constexpr,
    span: tl.constexpr,
    tile_rows: tl.constexpr,
    height: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """With `ranks`, it counts each expert's parts for `place`. Without, its one program sorts them."""
    follow(overlap)
    row = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    expert = tl.arange(0, span)
    header = table + tl.program_id(0) * height // block_rows * _TABLE_WIDTH
    live = row < tl.load(header) + tl.load(header + 1)
    scores = tl.load(logits + row * routed + expert[None, :], live & (expert[None, :] < routed), other=0)
    # A row that has overflowed still needs its experts, so that the fault reaches the output as a NaN.
    scores = tl.where(tl.abs(scores) < 1e30, scores, 0)
    scores = tl.where(expert[None, :] < routed, scores, float("-inf"))

    choice = tl.full([height, span], -1, tl.int32)
    peak = tl.max(scores, axis=1)
    mass = tl.zeros([height], tl.float32)  # It is added up in one order, whatever the tile's height.
    for index in tl.static_range(top_k):
        highest, best = tl.max(tl.where(choice < 0, scores, float("-inf")), axis=1, return_indices=True)
        choice = tl.where(expert[None, :] == best[:, None], index, choice)
        mass += tl.exp(highest - peak)
    share = tl.exp(scores - peak[:, None]) / mass[:, None]
    is_shared = (expert[None, :] >= routed) & (expert[None, :] < routed + shared)
    choice = tl.where(is_shared, top_k + expert[None, :] - routed, choice)
    part = row * (top_k + shared) + choice
    tl.store(shares + part, tl.where(is_shared, 1.0, share), (choice >= 0) & (row < rows))
    tl.store(experts + part, tl.where(live, expert[None, :], -1), (choice >= 0) & (row < rows))

    taken = ((choice >= 0) & live).to(tl.int32)
    if ranks is not None:
        earlier = tl.atomic_add(counts + expert, tl.sum(taken, axis=0), sem="relaxed")
        tl.store(ranks + part, earlier[None, :] + tl.cumsum(taken, axis=0) - 1, taken > 0)
    else:
        used = tl.max(taken, axis=0)
        start = tl.cumsum(used, axis=0) - used
        tl.store(starts + expert, start)
        tile = order + start[None, :] * tile_rows
        tl.store(tile + row, tl.where(taken > 0, part, -1), used[None, :] > 0)
        slot = tl.arange(0, tile_rows)[:, None]
        tl.store(tile + slot, -1, (slot >= height) & (used[None, :] > 0))


@triton.jit(do_not_specialize=["parts"])
def place(
    experts: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    parts: int,
    span: tl.constexpr,
    tile_rows: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """Give each expert whole tiles of `order`. A part's place within them varies, which changes no bit."""
    expert = tl.arange(0, span)
    tiles = tl.cdiv(tl.load(counts + expert), tile_rows)
    if tl.program_id(0) == 0:
        tl.store(starts + expert, tl.cumsum(tiles, axis=0) - tiles)
    part = tl.program_id(0) * height + tl.arange(0, height)
    own = tl.load(experts + part, part < parts, other=-1)
    start = tl.sum(tl.where(expert[None, :] < own[:, None], tiles[None, :], 0), axis=1)
    tl.store(order + start * tile_rows + tl.load(ranks + part, own >= 0, other=0), part, own >= 0)


@triton.jit
def combine(
    total: tl.tensor,
    parts: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    choices: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    follow(overlap)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * span + tl.arange(0, span)
    inside = (column < width) & (tl.load(experts + row * choices) >= 0)
    values = tl.load(total + row * width + column, inside).to(tl.float32)
    for choice in tl.static_range(choices):
        part = row * choices + choice
        values += tl.load(shares + part) * tl.load(parts + part * width + column, inside).to(tl.float32)
    tl.store(total + row * width + column, values.to(total.dtype.element_ty), inside)
