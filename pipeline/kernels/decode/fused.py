"""The decode operations as Triton kernels. A layer is five launches, and each reads its weights once.

No order of summing depends on the size of the batch, so a sequence's bits never do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inkmill.pipeline.kernels.decode.plain import (
    Attention,
    DecodeKernels,
    Linear,
    attention_passes,
    new_output,
)
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.kernels.triton.overlap import follow, overlapping

FEW_ROWS = 32  # in one sequence; up to here a product is bound by reading its weights


class FusedDecodeKernels(DecodeKernels):
    """The portable set, for any NVIDIA GPU that has bf16."""

    name = "fused"
    batches = True
    largest_batch = 64
    overlap = False  # whether a kernel is launched while the one before it still runs, which needs Hopper

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        sequences, given, channels = x.shape
        length = given - layer.reach
        outputs = len(layer.weight)
        eps = layer.norm_eps
        if eps and length > FEW_ROWS:
            # On Hopper, a tall tile that was also summed for its norm gave other results at each launch.
            x = torch.rms_norm(x, [channels], eps=eps)
            eps = 0.0
        out = new_output(x, layer)
        tile_rows, tile_columns, depth, stages = _tiling(sequences, length, outputs, channels)
        _linear[triton.cdiv(outputs, tile_columns), triton.cdiv(sequences * length, tile_rows)](
            x.contiguous(),
            layer.weight,
            layer.bias,
            None if residual is None else residual.contiguous(),
            out,
            sequences * length,
            length,
            channels=channels,
            outputs=outputs,
            taps=layer.taps,
            dilation=layer.dilation,
            eps=eps,
            activation=layer.activation,
            tile_rows=tile_rows,
            tile_columns=tile_columns,
            depth=depth,
            num_stages=stages,
            **overlapping(self.overlap),
        )
        return out

    def attend(
        self, qkv: Tensor, shape: Attention, gains: Tensor | None, places: Places, layer: int, offset: int
    ) -> Tensor:
        sequences, length, _ = qkv.shape
        out = qkv.new_empty(sequences, length, shape.heads * shape.head_dim)
        tile = min(128, triton.next_power_of_2(shape.window))
        for stores, reads in attention_passes(length):
            _attend[sequences * length, shape.heads](
                qkv,
                gains,
                shape.frequencies,
                places.table,
                out,
                layer,
                offset,
                length,
                layers=places.caches[0].shape[1],
                heads=shape.heads,
                key_heads=shape.key_heads,
                head_dim=shape.head_dim,
                eps=shape.eps,
                window=shape.window,
                ring=shape.ring,
                tile=tile,
                stores=stores,
                reads=reads,
                num_warps=8 if tile > 32 else 2,
                **overlapping(self.overlap),
            )
        return out

    def snake(self, x: Tensor, shape: Tensor, earlier: Tensor | None = None) -> Tensor:
        sequences, length, channels = x.shape
        reach = 0 if earlier is None else earlier.shape[1]
        out = x.new_empty(sequences, reach + length, channels)
        columns = min(128, max(16, channels & -channels))
        rows = 1024 // columns
        _snake[triton.cdiv(channels, columns), triton.cdiv(reach + length, rows), sequences](
            x.contiguous(),
            shape,
            earlier,
            out,
            length,
            reach,
            0 if earlier is None else earlier.stride(0),
            channels,
            rows,
            columns,
            **overlapping(self.overlap),
        )
        return out

    def load_rows(self, places: Places) -> Tensor:
        rows = places.caches[0].new_empty(len(places.table), places.caches[0].shape[1])
        self._copy_rows(places, rows, stores=False)
        return rows

    def store_rows(self, places: Places, rows: Tensor) -> None:
        self._copy_rows(places, rows.contiguous(), stores=True)

    def _copy_rows(self, places: Places, rows: Tensor, stores: bool) -> None:
        sequences, width = rows.shape
        grid = (triton.cdiv(width, 2048), sequences)
        _copy_rows[grid](places.table, rows, width, 2048, stores, **overlapping(self.overlap))

    def sample(self, logits: Tensor, temperature: Tensor, top_k: Tensor, uniform: Tensor) -> Tensor:
        sequences, codes = logits.shape
        assert temperature.stride() == top_k.stride() == uniform.stride()
        out = torch.empty(sequences, dtype=torch.int64, device=logits.device)
        block = triton.next_power_of_2(codes)
        _sample[(sequences,)](
            logits,
            temperature,
            top_k,
            uniform,
            out,
            uniform.stride(0),
            codes,
            block,
            **overlapping(self.overlap),
        )
        return out


def _tiling(sequences: int, length: int, outputs: int, channels: int) -> tuple[int, int, int, int]:
    """A tile's rows, columns and depth, and the stages of its pipeline."""
    depth = max(16, channels & -channels)  # the largest power of 2 that divides it
    if length > FEW_ROWS and sequences * length * outputs >= 2**21:
        # Each output is still one running sum over the channels, so its bits stay the same.
        return 128, min(128, max(32, triton.next_power_of_2(outputs))), min(depth, 64), 3
    if length > FEW_ROWS:
        return 64, 32, min(depth, 128), 3
    # Narrow tiles, so that every processor has some of the weights to fetch.
    if outputs >= 4096:
        return 16, 32, min(depth, 256), 4
    return 16, 16, min(depth, 256), 6


@triton.jit(do_not_specialize=["rows", "length"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: int,
    length: int,
    channels: tl.constexpr,
    outputs: tl.constexpr,
    taps: tl.constexpr,
    dilation: tl.constexpr,
    eps: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    depth: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)
    column = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)
    inner = tl.arange(0, depth)[None, :]
    live = (row < rows)[:, None]
    source = row + row // length * ((taps - 1) * dilation)  # each sequence's earlier rows stand before it
    x_rows = x + source[:, None] * channels + inner
    weight_rows = weight + tl.minimum(column, outputs - 1)[:, None] * (taps * channels) + inner
    steps: tl.constexpr = (channels + depth - 1) // depth
    total = tl.zeros([tile_rows, tile_columns], tl.float32)
    squares = tl.zeros([tile_rows, depth], tl.float32)
    follow(overlap)
    for step in range(taps * steps):
        tap = step // steps
        start = step % steps * depth
        if channels % depth == 0:
            left = tl.load(x_rows + tap * (dilation * channels) + start, live, other=0)
            right = tl.load(weight_rows + step * depth)
        else:
            within = start + inner < channels
            left = tl.load(x_rows + tap * (dilation * channels) + start, live & within, other=0)
            right = tl.load(weight_rows + tap * channels + start, within, other=0)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
        if eps > 0:
            squares += left.to(tl.float32) * left.to(tl.float32)
    if eps > 0:
        total *= tl.rsqrt(tl.sum(squares, axis=1) / channels + eps)[:, None]
    if bias is not None:
        total += tl.load(bias + column, column < outputs).to(tl.float32)[None, :]

    if activation == "swiglu":
        gate, value = tl.split(tl.reshape(total, [tile_rows, tile_columns // 2, 2]))
        pair = tl.program_id(0) * (tile_columns // 2) + tl.arange(0, tile_columns // 2)[None, :]
        gated = (gate * tl.sigmoid(gate) * value).to(out.dtype.element_ty)
        tl.store(out + row[:, None] * (outputs // 2) + pair, gated, live & (pair < outputs // 2))
    else:
        if activation == "silu":
            total *= tl.sigmoid(total)
        if activation == "gelu":
            total *= 0.5 + 0.5 * tl.erf(total * 0.7071067811865476)
        place = row[:, None] * outputs + column[None, :]
        inside = live & (column < outputs)[None, :]
        if residual is not None:
            total += tl.load(residual + place, inside).to(tl.float32)
        tl.store(out + place, total.to(out.dtype.element_ty), inside)


@triton.jit
def _rotated(
    head: tl.tensor, gains: tl.tensor, side: tl.constexpr, angles: tl.tensor, eps: tl.constexpr
) -> tl.tensor:
    """One head's query or key, normed and with its rotary position."""
    head_dim: tl.constexpr = angles.shape[0]
    channel = tl.arange(0, head_dim)
    opposite = (channel + head_dim // 2) % head_dim
    x = tl.load(head + channel).to(tl.float32)
    partner = tl.load(head + opposite).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(x * x, axis=0) / head_dim + eps)
        x *= scale * tl.load(gains + side * head_dim + channel).to(tl.float32)
        partner *= scale * tl.load(gains + side * head_dim + opposite).to(tl.float32)
    return x * tl.cos(angles) + tl.where(channel < head_dim // 2, -partner, partner) * tl.sin(angles)


@triton.jit(do_not_specialize=["layer", "offset", "length"])
def _attend(
    qkv: tl.tensor,
    gains: tl.tensor,
    frequencies: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    layer: int,
    offset: int,
    length: int,
    layers: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    head_dim: tl.constexpr,
    eps: tl.constexpr,
    window: tl.constexpr,
    ring: tl.constexpr,
    tile: tl.constexpr,
    stores: tl.constexpr,
    reads: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One head of one row. Its own key and value stay in registers, and earlier ones come from the cache."""
    width: tl.constexpr = key_heads * head_dim
    stride: tl.constexpr = layers * 2 * width
    row = tl.program_id(0)
    head = tl.program_id(1)
    key_head = head // (heads // key_heads)
    channel = tl.arange(0, head_dim)
    follow(overlap)
    entry = table + row // length * 2
    cache = tl.multiple_of(tl.load(entry).to(qkv.dtype), 16) + layer * (2 * width) + key_head * head_dim
    position = tl.load(entry + 1).to(tl.int32) + offset + row % length
    angles = position * tl.load(frequencies + channel)
    own = qkv + row * (heads * head_dim + 2 * width)
    own_key = own + (heads + key_head) * head_dim
    key = _rotated(own_key, gains, 1, angles, eps).to(qkv.dtype.element_ty)
    value = tl.load(own_key + width + channel)
    if reads:
        query = _rotated(own + head * head_dim, gains, 0, angles, eps) / head_dim**0.5
        peak = tl.sum(query * key.to(tl.float32), axis=0)
        mass = tl.zeros_like(peak) + 1
        total = value.to(tl.float32)
        for start in range(tl.maximum(position + 1 - window, 0), position, tile):
            earlier = start + tl.arange(0, tile)
            there = earlier < position
            at = cache + (earlier % ring).to(tl.int64)[:, None] * stride + channel[None, :]
            keys = tl.load(at, there[:, None], other=0).to(tl.float32)
            values = tl.load(at + width, there[:, None], other=0).to(tl.float32)
            scores = tl.where(there, tl.sum(keys * query[None, :], axis=1), float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, axis=0))
            weights = tl.exp(scores - higher)
            decay = tl.exp(peak - higher)
            total = total * decay + tl.sum(values * weights[:, None], axis=0)
            mass = mass * decay + tl.sum(weights, axis=0)
            peak = higher
        tl.store(out + (row * heads + head) * head_dim + channel, (total / mass).to(out.dtype.element_ty))
    if stores:
        slot = cache + (position % ring).to(tl.int64) * stride + channel
        first_of_group = head % (heads // key_heads) == 0
        tl.store(slot, key, first_of_group)
        tl.store(slot + width, value, first_of_group)


@triton.jit(do_not_specialize=["length", "reach"])
def _snake(
    x: tl.tensor,
    shape: tl.tensor,
    earlier: tl.tensor,
    out: tl.tensor,
    length: int,
    reach: int,
    earlier_stride: int,
    channels: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * columns + tl.arange(0, columns)[None, :]
    row = tl.program_id(1) * rows + tl.arange(0, rows)[:, None]
    sequence = tl.program_id(2)
    frequency = tl.load(shape + channel, channel < channels)
    amplitude = tl.load(shape + channels + channel, channel < channels)
    inside = (row < reach + length) & (channel < channels)
    follow(overlap)
    source = x + (sequence * length + row - reach) * channels + channel
    values = tl.load(source, inside & (row >= reach), other=0).to(tl.float32)
    wave = tl.sin(values * frequency)
    result = (values + amplitude * wave * wave).to(out.dtype.element_ty)
    if earlier is not None:
        kept = tl.load(earlier + sequence * earlier_stride + row * channels + channel, inside & (row < reach))
        result = tl.where(row < reach, kept, result)
    tl.store(out + (sequence * (reach + length) + row) * channels + channel, result, inside)


@triton.jit(do_not_specialize_on_alignment=["table"])
def _copy_rows(
    table: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    stores: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    sequence = tl.program_id(1)
    column = tl.program_id(0) * block + tl.arange(0, block)
    follow(overlap)
    matrix = tl.multiple_of(tl.load(table + 2 * sequence).to(rows.dtype), 16)
    own = matrix + tl.load(table + 2 * sequence + 1) * width + column
    batched = rows + sequence * width + column
    if stores:
        tl.store(own, tl.load(batched, column < width), column < width)
    else:
        tl.store(batched, tl.load(own, column < width), column < width)


@triton.jit(do_not_specialize=["temperatures", "top_ks", "uniforms", "stride"])
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    uniforms: tl.tensor,
    out: tl.tensor,
    stride: int,
    codes: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    code = tl.arange(0, block)
    follow(overlap)
    scores = tl.load(logits + row * codes + code, code < codes, other=float("-inf"))
    temperature = tl.load(temperatures + row * stride)
    peak = tl.max(scores, axis=0)
    chosen = tl.min(tl.where(scores == peak, code, codes - 1), axis=0)
    if temperature > 0:
        # Floats that are not negative sort as their bits do. So the k-th smallest gap below the peak can
        # be found a bit at a time, with no sorting.
        gaps = (peak - scores).to(tl.int32, bitcast=True)
        top_k = tl.load(top_ks + row * stride).to(tl.int32)
        widest = 0
        for bit in range(30, -1, -1):
            wider = widest | (1 << bit)
            widest = tl.where(tl.sum((gaps < wider).to(tl.int32), axis=0) < top_k, wider, widest)
        weights = tl.where(gaps <= widest, tl.exp((scores - peak) / temperature), 0)
        running = tl.cumsum(weights, axis=0)
        passed = running > tl.load(uniforms + row * stride) * tl.max(running, axis=0)
        drawn = tl.min(tl.where(passed & (weights > 0), code, block), axis=0)
        chosen = tl.where(drawn < codes, drawn, chosen)
    tl.store(out + row, chosen)
