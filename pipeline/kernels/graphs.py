"""CUDA graphs, for passes so short that launching them would take longer than running them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.pack import Pack

Result = TypeVar("Result")


class Graph(Generic[Result]):
    """One recorded pass, which reads `inputs`. Graphs that never run at once may share a memory pool."""

    def __init__(
        self, forward: Callable[[], Result], inputs: Sequence[Tensor] = (), pool: Any = None
    ) -> None:
        forward()  # Nothing can be compiled during a recording.
        self.inputs = inputs
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            self._result = forward()

    @property
    def pool(self) -> Any:
        return self._graph.pool()

    def __call__(self, *inputs: Tensor) -> Result:
        """Replay it with these in place of its first inputs. The next replay overwrites the result."""
        for recorded, new in zip(self.inputs, inputs, strict=False):
            recorded.copy_(new, non_blocking=True)
        self._graph.replay()
        return self._result


class Graphs:
    """One kind of pass, with a graph for each of a few row counts.

    All that differs between jobs is in a graph's inputs. Every one is overwritten before a replay, and the
    caller gets copies of the outputs, so no job can read another's. The graphs are recorded at start-up, in
    one pool, so their memory is fixed.
    """

    def __init__(self, kernels: Kernels, forward: Callable[..., Sequence[Tensor]]) -> None:
        """`forward` takes a pack and tensors, and gives tensors of [..., rows, columns]."""
        self._kernels = kernels
        self._forward = forward
        self._recordings: dict[tuple[int, int], Graph[Sequence[Tensor]]] = {}

    def record(self, pack: Pack, *inputs: Tensor) -> None:
        """`pack` is one lane. Record the largest first, and the others fit in its memory."""
        if not self._kernels.replays(pack):
            return
        pool = next((earlier.pool for earlier in self._recordings.values()), None)
        graph = Graph(partial(self._forward, pack, *inputs), (pack.rotation, pack.table, *inputs), pool)
        self._recordings[pack.rows, pack.short_blocks(pack.rows)] = graph

    def covers(self, pack: Pack) -> bool:
        return (pack.rows, 0) in self._recordings and self._kernels.replays(pack)

    def __call__(self, pack: Pack, *inputs: Tensor) -> Sequence[Tensor]:
        """What `forward` gives. A replay leaves off the last lane's padding."""
        if not self.covers(pack):
            return self._forward(pack, *inputs)
        # A graph for blocks that are half padding is quicker, and one for whole blocks serves any pack.
        shape = (pack.rows, pack.short_blocks(pack.rows))
        graph = self._recordings.get(shape) or self._recordings[pack.rows, 0]
        outputs = graph(pack.rotation, pack.table, *inputs)
        rows = pack.spans[-1].stop
        return [output[..., :rows, :].clone(memory_format=torch.contiguous_format) for output in outputs]
