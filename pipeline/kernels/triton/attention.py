"""Flash attention in Triton, for every lane of a pack in one launch, reading each prefix where it lies."""

import triton
import triton.language as tl

from inkmill.pipeline.kernels import pack

TILINGS = [
    {"tile": 128, "num_stages": 3, "num_warps": 8},
    {"tile": 64, "num_stages": 3, "num_warps": 8},
    {"tile": 64, "num_stages": 2, "num_warps": 8},
]

_MAX_PEERS = tl.constexpr(pack.MAX_PEERS)
_PEERS = tl.constexpr(pack.TABLE_PEERS)
_SEGMENTS = tl.constexpr(pack.TABLE_SEGMENTS)
_ENTRY = tl.constexpr(pack.TABLE_ENTRY)
_WIDTH = tl.constexpr(pack.TABLE_WIDTH)


@triton.jit
def _absorb(
    state: tl.tuple,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    limits: tl.tensor,
    stride: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Fold keys `begin` to `end` into the running softmax. With `limits`, a query sees those below its."""
    total, peak, mass = state
    head_dim: tl.constexpr = query.shape[1]
    scale: tl.constexpr = 1.4426950408889634 / head_dim**0.5  # for exp2
    within = tl.arange(0, tile)[:, None] * stride + tl.arange(0, head_dim)[None, :]
    for start in range(begin, end, tile):
        at, index = tl.cast(start, tl.int64) * stride, start + tl.arange(0, tile)
        if limits is None:
            scores = tl.dot(query, tl.trans(tl.load(keys + at + within)))
            value = tl.load(values + at + within)
        else:
            scores = tl.dot(query, tl.trans(tl.load(keys + at + within, index[:, None] < end, other=0)))
            scores = tl.where(index[None, :] < limits[:, None], scores, float("-inf"))
            value = tl.load(values + at + within, index[:, None] < end, other=0)
        higher = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
        peak, mass = higher, mass * decay + tl.sum(weights, axis=1)
    return total, peak, mass


@triton.jit
def _kv_layer(entry: tl.tensor, layer: tl.tensor, size: tl.tensor, like: tl.tensor) -> tl.tensor:
    address = tl.multiple_of(tl.load(entry).to(like.dtype), 16)
    return address + layer % tl.load(entry + 1) * size


@triton.jit(do_not_specialize=["layer"])
def attend(
    qkv: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    layer: int,
    shared: tl.constexpr,
    width: tl.constexpr,
    head_dim: tl.constexpr,
    block_rows: tl.constexpr,
    queries: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """`width` is that of the keys, and the queries are `shared` times as wide."""
    stride: tl.constexpr = (shared + 2) * width
    first, head = tl.program_id(0) * queries, tl.program_id(1) // shared * head_dim
    header = table + first // block_rows * _WIDTH
    lane_start = tl.load(header)
    causal = tl.load(header + 2) != 0
    rows = (first + tl.arange(0, queries)).to(tl.int64)
    channels = tl.program_id(1) * head_dim + tl.arange(0, head_dim)[None, :]
    query = tl.load(qkv + rows[:, None] * stride + channels)
    nothing = tl.zeros([queries], tl.float32)
    state = (tl.zeros([queries, head_dim], tl.float32), nothing - float("inf"), nothing)

    for segment in range(tl.load(header + 3).to(tl.int32)):
        entry = header + _SEGMENTS + segment * _ENTRY
        size, tokens = tl.load(entry) * width, tl.load(entry).to(tl.int32)
        keys = _kv_layer(entry + 1, layer, size, qkv) + head
        values = _kv_layer(entry + 3, layer, size, qkv) + head
        whole, limits = tokens // tile * tile, tl.zeros([queries], tl.int32) + tokens
        state = _absorb(state, query, keys, values, 0, whole, None, width, tile)
        state = _absorb(state, query, keys, values, whole, tokens, limits, width, tile)

    for index in range(
        _MAX_PEERS + 1
    ):  # The lane's peers, of which an absent one has no rows, and then itself.
        own = index == _MAX_PEERS
        span = header + tl.where(own, 0, _PEERS + 2 * index)
        keys = qkv + tl.load(span) * stride + shared * width + head
        tokens = tl.load(span + 1).to(tl.int32)
        limits = tl.where(causal & own, tl.minimum((rows - lane_start + 1).to(tl.int32), tokens), tokens)
        whole = tl.min(limits, axis=0) // tile * tile
        end = tl.max(limits, axis=0)
        state = _absorb(state, query, keys, keys + width, 0, whole, None, stride, tile)
        state = _absorb(state, query, keys, keys + width, whole, end, limits, stride, tile)

    total, _, mass = state
    attended = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * shared * width + channels, attended)
