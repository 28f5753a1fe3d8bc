"""CUDA graphs, for passes so short that launching them would take longer than running them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.pack import Pack


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Graphs:
    """One kind of pass, with a graph for each of a few row counts.

    All that differs between jobs is in a graph's inputs. Every one is overwritten before a replay, and the
    caller gets copies of the outputs, so no job can read another's. The graphs are recorded at start-up, in
    one pool, so their memory is fixed.
    """

    def __init__(self, kernels: Kernels, forward: Callable[..., Sequence[Tensor]]) -> None:
        """`forward` takes a pack and tensors, and gives tensors of [..., rows, columns]."""
        self._kernels, self._forward = kernels, forward
        self._recordings: dict[tuple[int, int], _Recording] = {}

    def record(self, pack: Pack, *inputs: Tensor) -> None:
        """`pack` is one lane. Record the largest first, and the others fit in its memory."""
        if not self._kernels.replays(pack):
            return
        self._forward(pack, *inputs)  # nothing can be compiled during a recording
        graph = torch.cuda.CUDAGraph()
        pool = next((earlier.graph.pool() for earlier in self._recordings.values()), None)
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            outputs = self._forward(pack, *inputs)
        shape = (pack.rows, pack.short_blocks(pack.rows))
        self._recordings[shape] = _Recording(graph, (pack.rotation, pack.table, *inputs), outputs)

    def covers(self, pack: Pack) -> bool:
        return (pack.rows, 0) in self._recordings and self._kernels.replays(pack)

    def __call__(self, pack: Pack, *inputs: Tensor) -> Sequence[Tensor]:
        """What `forward` gives. A replay leaves off the last lane's padding."""
        if not self.covers(pack):
            return self._forward(pack, *inputs)
        # A graph for blocks that are half padding is quicker, and one for whole blocks serves any pack.
        shape = (pack.rows, pack.short_blocks(pack.rows))
        graph, recorded, outputs = self._recordings.get(shape) or self._recordings[pack.rows, 0]
        for old, new in zip(recorded, (pack.rotation, pack.table, *inputs), strict=True):
            old.copy_(new)
        graph.replay()
        rows = pack.spans[-1].stop
        return [output[..., :rows, :].clone(memory_format=torch.contiguous_format) for output in outputs]
