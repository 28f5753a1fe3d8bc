"""Attention for one new row of each of a few texts. Several programs share each cache."""

import triton
import triton.language as tl

from inkmill.pipeline.kernels.triton.overlap import follow

SPLITS = 16
_SPLITS = tl.constexpr(SPLITS)
_LEAST_ROWS = tl.constexpr(16)  # that the tensor cores take


@triton.jit(do_not_specialize=["layer"])
def attend_split(
    qkv: tl.tensor,
    table: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    layer: int,
    layers: tl.constexpr,
    key_heads: tl.constexpr,
    shared: tl.constexpr,
    head_dim: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """The heads that share one head of keys, over one split of a cache. `weights` gets its log-sum-exp."""
    follow(overlap)
    split = tl.program_id(0)
    key_head = tl.program_id(1)
    row = tl.program_id(2)
    width: tl.constexpr = key_heads * head_dim
    stride: tl.constexpr = layers * 2 * width
    channel = tl.arange(0, head_dim)[None, :]
    member = tl.arange(0, _LEAST_ROWS)
    head = key_head * shared + member % shared
    query = tl.load(qkv + row * (shared + 2) * width + head[:, None] * head_dim + channel)
    cache = tl.multiple_of(tl.load(table + 2 * row).to(qkv.dtype), 16)
    cache += layer * 2 * width + key_head * head_dim
    length = tl.load(table + 2 * row + 1).to(tl.int32)
    share = tl.cdiv(length, _SPLITS * 16) * 16
    end = tl.minimum((split + 1) * share, length)

    total = tl.zeros([_LEAST_ROWS, head_dim], tl.float32)
    mass = tl.zeros([_LEAST_ROWS], tl.float32)
    peak = mass - 1e30
    for start in range(split * share, end, tile):
        position = start + tl.arange(0, tile)
        at = cache + position[:, None].to(tl.int64) * stride + channel
        keys = tl.load(at, position[:, None] < end, other=0)
        values = tl.load(at + width, position[:, None] < end, other=0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") / head_dim**0.5
        scores = tl.where(position[None, :] < end, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        chances = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        total = tl.dot(chances.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        mass = mass * decay + tl.sum(chances, axis=1)
        peak = higher
    mass = tl.maximum(mass, 1e-30)
    slot = (row * key_heads * shared + head) * _SPLITS + split
    tl.store(totals + slot[:, None] * head_dim + channel, total / mass[:, None], member[:, None] < shared)
    tl.store(weights + slot, peak + tl.log(mass), member < shared)


@triton.jit(do_not_specialize=["layer"])
def merge_splits(
    qkv: tl.tensor,
    table: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    layer: int,
    layers: tl.constexpr,
    key_heads: tl.constexpr,
    shared: tl.constexpr,
    head_dim: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One head of one row. It joins the splits with the row's own key and value, and appends those."""
    follow(overlap)
    head = tl.program_id(0)
    row = tl.program_id(1)
    width: tl.constexpr = key_heads * head_dim
    channel = tl.arange(0, head_dim)
    own = qkv + row * (shared + 2) * width + channel
    query = tl.load(own + head * head_dim).to(tl.float32)
    key = tl.load(own + shared * width + head // shared * head_dim)
    value = tl.load(own + (shared + 1) * width + head // shared * head_dim)
    slot = (row * key_heads * shared + head) * _SPLITS + tl.arange(0, _SPLITS)
    earlier = tl.load(weights + slot)
    partial = tl.load(totals + slot[:, None] * head_dim + channel[None, :])
    position = tl.load(table + 2 * row + 1)
    cache = tl.load(table + 2 * row).to(qkv.dtype) + (position * layers + layer) * 2 * width

    score = tl.sum(query * key.to(tl.float32), axis=0) / head_dim**0.5
    peak = tl.maximum(score, tl.max(earlier, axis=0))
    chances = tl.exp(earlier - peak)
    own_chance = tl.exp(score - peak)
    total = tl.sum(partial * chances[:, None], axis=0) + own_chance * value.to(tl.float32)
    attended = total / (tl.sum(chances, axis=0) + own_chance)
    tl.store(out + row * shared * width + head * head_dim + channel, attended.to(out.dtype.element_ty))
    tl.store(cache + head // shared * head_dim + channel, key, head % shared == 0)
    tl.store(cache + width + head // shared * head_dim + channel, value, head % shared == 0)
