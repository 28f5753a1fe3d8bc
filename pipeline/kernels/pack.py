"""The layout of one forward pass: several images' rows side by side, each with its own attention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.kernels.operands import Adapter, FullUpdate, Operand, Update

# On a GPU, each image is padded to a multiple of this. Below it, cuBLAS picks kernels that round differently.
BLOCK_ROWS = 256

# The attention kernels read one row of `Pack.table` for each block of rows. It has the block's lane (start,
# rows, causal, segments), each of its peers (start, rows), and then each segment of its prefix (tokens, keys,
# their depth, values, their depth).
MAX_PEERS = 2
MAX_SEGMENTS = 12
TABLE_PEERS = 4
TABLE_SEGMENTS = TABLE_PEERS + 2 * MAX_PEERS
TABLE_ENTRY = 5
TABLE_WIDTH = TABLE_SEGMENTS + TABLE_ENTRY * MAX_SEGMENTS


@dataclass(eq=False)
class KvTensor:
    """The keys, or the values, of a stretch of prefix in every layer."""

    data: Tensor  # [layers, tokens, width]
    scale: Tensor | None = None  # [layers, tokens, heads], where `data` is fp8
    handle: Tensor | None = None  # whatever the kernels need beside it, made on first use

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scale is None else self.scale.nbytes)


@dataclass(frozen=True, eq=False)
class Segment:
    keys: KvTensor
    values: KvTensor

    @property
    def tokens(self) -> int:
        return self.keys.data.shape[1]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


def joined(segments: Sequence[Segment]) -> Segment:
    if len(segments) == 1:
        return segments[0]
    keys = torch.cat([segment.keys.data for segment in segments], dim=1)
    values = torch.cat([segment.values.data for segment in segments], dim=1)
    return Segment(KvTensor(keys), KvTensor(values))


@dataclass(frozen=True, eq=False)
class Lane:
    """Rows that share their weights and their modulation: one image under one prompt, or a stretch of text.

    They attend to each other, to their prefix, and to their peers, which are the other lanes of their group.
    A causal lane sees no peers, though they see it.
    """

    rotation: Tensor  # [rows, head_dim]: the cosine and sine for each pair of channels
    prefix: tuple[Segment, ...] = ()  # in any order, since every row sees all of it
    causal: bool = False
    adapter: Adapter | None = None
    stream: int = 0
    group: int | None = None

    def update(self, matrix: Operand) -> Update | FullUpdate | None:
        return self.adapter.updates.get(matrix.name) if self.adapter else None

    @property
    def rows(self) -> int:
        return len(self.rotation)


class Run(NamedTuple):
    """Neighbouring lanes that read the same weights, and so can share a product."""

    first: Lane
    spans: list[slice]  # each lane's whole blocks

    @property
    def rows(self) -> slice:
        return slice(self.spans[0].start, self.spans[-1].stop)


@dataclass(eq=False)
class Pack:
    """The lanes of one pass. Each starts on a block's edge, so no lane's result depends on another."""

    lanes: Sequence[Lane]
    block_rows: int
    spans: list[slice]  # each lane's rows
    rotation: Tensor  # [rows, head_dim]
    table: Tensor  # [blocks, TABLE_WIDTH]
    expanded: dict[KvTensor, KvTensor] = field(default_factory=dict)  # room for one layer of each in fp8

    @property
    def rows(self) -> int:
        return len(self.rotation)

    @cached_property
    def padded_spans(self) -> list[slice]:
        """Each lane's whole blocks."""
        return [slice(*edges) for edges in pairwise([*(span.start for span in self.spans), self.rows])]

    @cached_property
    def runs(self) -> list[Run]:
        runs: list[Run] = []
        for lane, span in zip(self.lanes, self.padded_spans, strict=True):
            if runs and runs[-1].first.stream == lane.stream and runs[-1].first.adapter is lane.adapter:
                runs[-1].spans.append(span)
            else:
                runs.append(Run(lane, [span]))
        return runs

    @cached_property
    def block_lanes(self) -> Tensor:
        """The index of each block's lane, on the device."""
        counts = torch.tensor([(span.stop - span.start) // self.block_rows for span in self.padded_spans])
        return upload(torch.repeat_interleave(counts), self.rotation.device)

    @property
    def replayable(self) -> bool:
        """Whether its tensors say all that a pass needs, so that a recorded one can be replayed on them."""
        return not self.expanded and not any(lane.adapter or lane.stream for lane in self.lanes)

    def short_blocks(self, end: int) -> int:
        """How many blocks in a row, counting back from the row `end`, are at least half padding."""
        count = 0
        for span, padded in zip(reversed(self.spans), reversed(self.padded_spans), strict=True):
            if (
                padded.stop == end - count * self.block_rows
                and 2 * (padded.stop - span.stop) >= self.block_rows
            ):
                count += 1
        return count

    def lane_at(self, span: slice) -> Lane:
        return self.lanes[self.spans.index(span)]

    def peers(self, span: slice) -> list[slice]:
        return _peers(self.lanes, self.spans, span)

    def per_block(self, values: Sequence[Tensor]) -> Tensor:
        """Repeat one value for each lane into one for each block."""
        return torch.stack(list(values)).index_select(0, self.block_lanes)

    def readable(self, kv: KvTensor) -> KvTensor:
        return self.expanded.get(kv, kv)


@dataclass(frozen=True)
class Places:
    """Where each sequence of a batch keeps its keys and values, and how many it has so far."""

    caches: Sequence[Tensor]  # [positions, layers, 2, key_heads, head_dim] each
    positions: Sequence[int]
    table: Tensor  # the same on the device, for kernels: each cache's address, and the position

    @staticmethod
    def rows(caches: Sequence[Tensor], positions: Sequence[int]) -> list[list[int]]:
        return [[cache.data_ptr(), position] for cache, position in zip(caches, positions, strict=True)]

    @classmethod
    def of(cls, caches: Sequence[Tensor], positions: Sequence[int]) -> "Places":
        return cls(caches, positions, upload(torch.tensor(cls.rows(caches, positions)), caches[0].device))


def padded_rows(rows: int, block_rows: int = BLOCK_ROWS) -> int:
    return math.ceil(rows / block_rows) * block_rows


def lay_out(
    lanes: Sequence[Lane], block_rows: int, dtype: torch.dtype, address: Callable[[KvTensor], int]
) -> Pack:
    """`address` gives the number by which the attention kernel finds these keys or values."""
    *starts, rows = accumulate((padded_rows(lane.rows, block_rows) for lane in lanes), initial=0)
    spans = [slice(start, start + lane.rows) for start, lane in zip(starts, lanes, strict=True)]
    rotation = lanes[0].rotation.new_zeros(rows, lanes[0].rotation.shape[1])
    tensors = {kv for lane in lanes for segment in lane.prefix for kv in (segment.keys, segment.values)}
    expanded = {
        kv: KvTensor(torch.empty_like(kv.data[:1], dtype=dtype)) for kv in tensors if kv.scale is not None
    }
    table = []
    for lane, span in zip(lanes, spans, strict=True):
        rotation[span] = lane.rotation
        entry = [span.start, lane.rows, int(lane.causal), len(lane.prefix)]
        for peer in _peers(lanes, spans, span):
            entry += [peer.start, peer.stop - peer.start]
        entry = _filled(entry, TABLE_SEGMENTS)
        for segment in lane.prefix:
            keys, values = (expanded.get(kv, kv) for kv in (segment.keys, segment.values))
            entry += [segment.tokens, address(keys), len(keys.data), address(values), len(values.data)]
        table += [_filled(entry, TABLE_WIDTH)] * math.ceil(lane.rows / block_rows)
    return Pack(lanes, block_rows, spans, rotation, upload(torch.tensor(table), rotation.device), expanded)


def _peers(lanes: Sequence[Lane], spans: Sequence[slice], own: slice) -> list[slice]:
    own_lane = lanes[spans.index(own)]
    group = own_lane.group
    if group is None or own_lane.causal:
        return []
    return [span for lane, span in zip(lanes, spans, strict=True) if lane.group == group and span != own]


def _filled(entry: list[int], width: int) -> list[int]:
    assert len(entry) <= width
    return entry + [0] * (width - len(entry))
