"""The layout of one forward pass: several images' rows side by side, each attending to its own prefix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from inkmill.pipeline.kernels.operands import Adapter, Operand, Update
from inkmill.pipeline.timeline import upload

# On a GPU, each image is padded to a multiple of this. Below it, cuBLAS picks kernels that round differently.
BLOCK_ROWS = 256

# The attention kernels read one row of `Pack.table` for each block of rows: the block's span
# (start, rows, causal, segments), then for each segment (tokens, keys, their depth, values, their depth).
TABLE_HEADER, TABLE_ENTRY, TABLE_WIDTH = 4, 5, 64
MAX_SEGMENTS = (TABLE_WIDTH - TABLE_HEADER) // TABLE_ENTRY


@dataclass(eq=False)
class Plane:
    """The keys, or the values, of a stretch of prefix in every layer."""

    data: Tensor  # [layers, tokens, width]
    scale: Tensor | None = None  # [layers, tokens, heads], where `data` is fp8
    handle: Tensor | None = None  # whatever the kernels need beside it, made on first use

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scale is None else self.scale.nbytes)


@dataclass(frozen=True, eq=False)
class Segment:
    keys: Plane
    values: Plane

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
    return Segment(Plane(keys), Plane(values))


@dataclass(frozen=True, eq=False)
class Lane:
    """Rows that attend to a prefix and to each other: one image under one prompt, or a stretch of text."""

    rotation: Tensor  # [rows, head_dim]: the cosine and sine for each pair of channels
    prefix: tuple[Segment, ...]  # in any order, since every row sees all of it
    causal: bool = False
    adapter: Adapter | None = None

    def update(self, matrix: Operand) -> Update | None:
        return self.adapter.updates.get(matrix.name) if self.adapter else None

    @property
    def rows(self) -> int:
        return len(self.rotation)


@dataclass(eq=False)
class Pack:
    """Each lane starts on a block's edge, so a block has one lane and a lane's bits have no neighbours."""

    lanes: Sequence[Lane]
    block_rows: int
    spans: list[slice]  # each lane's rows
    rotation: Tensor  # [rows, head_dim]
    table: Tensor  # [blocks, TABLE_WIDTH]
    expanded: dict[Plane, Plane] = field(default_factory=dict)  # room for one layer of each fp8 plane

    @property
    def rows(self) -> int:
        return len(self.rotation)

    @property
    def padded_spans(self) -> list[slice]:
        """Each lane's whole blocks."""
        return [slice(*edges) for edges in pairwise([*(span.start for span in self.spans), self.rows])]

    @property
    def replayable(self) -> bool:
        """Whether its tensors say all that a pass needs, so that a recorded one can be replayed on them."""
        return not self.expanded and not any(lane.adapter for lane in self.lanes)

    def lane_at(self, span: slice) -> Lane:
        return self.lanes[self.spans.index(span)]

    def per_block(self, values: Sequence[Tensor]) -> Tensor:
        """Repeat one value a lane into one a block."""
        counts = (-(-lane.rows // self.block_rows) for lane in self.lanes)
        return torch.cat(
            [value.expand(count, *value.shape) for value, count in zip(values, counts, strict=True)]
        )

    def readable(self, plane: Plane) -> Plane:
        return self.expanded.get(plane, plane)


def lay_out(
    lanes: Sequence[Lane], block_rows: int, dtype: torch.dtype, address: Callable[[Plane], int]
) -> Pack:
    """`address` gives the number by which the attention kernel finds a plane."""
    blocks = [-(-lane.rows // block_rows) for lane in lanes]
    *starts, rows = accumulate((count * block_rows for count in blocks), initial=0)
    spans = [slice(start, start + lane.rows) for start, lane in zip(starts, lanes, strict=True)]
    rotation = lanes[0].rotation.new_zeros(rows, lanes[0].rotation.shape[1])
    planes = {plane for lane in lanes for segment in lane.prefix for plane in (segment.keys, segment.values)}
    expanded = {
        plane: Plane(torch.empty_like(plane.data[:1], dtype=dtype))
        for plane in planes
        if plane.scale is not None
    }
    table = []
    for lane, span, count in zip(lanes, spans, blocks, strict=True):
        assert len(lane.prefix) <= MAX_SEGMENTS
        rotation[span] = lane.rotation
        entry = [span.start, lane.rows, int(lane.causal), len(lane.prefix)]
        for segment in lane.prefix:
            keys, values = (expanded.get(plane, plane) for plane in (segment.keys, segment.values))
            entry += [segment.tokens, address(keys), len(keys.data), address(values), len(values.data)]
        table += [entry + [0] * (TABLE_WIDTH - len(entry))] * count
    return Pack(lanes, block_rows, spans, rotation, upload(torch.tensor(table), rotation.device), expanded)
