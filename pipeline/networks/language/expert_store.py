"""Keeps every layer's experts: on the device as far as they fit, and the rest in the host's pinned memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.device.arena import lodged
from inkmill.pipeline.device.pinned import pinned_bytes
from inkmill.pipeline.kernels.experts import Bank
from inkmill.pipeline.kernels.operands import Operand

BUFFERS = 2  # One layer's experts are fetched into one, while the layer before reads the other.

Expert = tuple[Operand, Operand]  # its gate_up and down matrices


class Banks(NamedTuple):
    """Some consecutive experts, whose matrices are views of one stretch of memory."""

    memory: Tensor
    gate_up: Bank
    down: Bank

    def within(self, memory: Tensor) -> "Banks":
        """The same experts, as views of a copy of their memory."""
        shapes = [bank.matrices.data for bank in (self.gate_up, self.down)]
        pieces = memory[: len(self.memory)].split([data.nbytes for data in shapes])
        gate_up, down = (
            Bank(bank.first, bank.matrices._replace(data=piece.view(like.dtype).view(like.shape)))
            for bank, piece, like in zip((self.gate_up, self.down), pieces, shapes, strict=True)
        )
        return Banks(memory, gate_up, down)


class _Fetch(NamedTuple):
    layer: int
    buffer: Tensor
    arrival: torch.cuda.Event


class ExpertStore:
    """Every layer has the same share on the host, so that the link is busy all through a pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._resident: list[list[Banks]] = []
        self._on_host: list[Banks] = []
        self._buffers: list[Tensor] = []
        self._fetches: deque[_Fetch] = deque()

    def add(self, numbers: range, experts: Iterable[Expert], on_host: int = 0) -> int:
        """Take the next layer's experts, one at a time, and give its index. The first go to the host."""
        rest = iter(experts)
        if on_host:
            self._on_host.append(self._stacked(numbers[:on_host], rest, pinned=True))
        self._resident.append([])
        if kept := numbers[on_host:]:
            banks = self._stacked(kept, rest, pinned=False)
            self._resident[-1].append(banks.within(lodged(banks.memory)))
        return len(self._resident) - 1

    def finish(self) -> None:
        if self._on_host and self._device.type == "cuda":
            self._link = torch.cuda.Stream(self._device)
            self._buffers = [self._room(self.largest_fetch_bytes) for _ in range(BUFFERS)]

    @property
    def largest_fetch_bytes(self) -> int:
        return max((len(banks.memory) for banks in self._on_host), default=0)

    @property
    def host_bytes(self) -> int:
        return sum(len(banks.memory) for banks in self._on_host)

    @contextmanager
    def open(self, layer: int, fetch: bool) -> Iterator[Sequence[Banks]]:
        """A layer's experts. With `fetch`, those of the host are on the device by the time they are read."""
        if not fetch or not self._buffers:
            yield [*self._resident[layer], *self._on_host[layer : layer + 1]]
            return
        if not self._fetches or self._fetches[0].layer != layer:  # This is the first pass, or one has failed.
            self._fetches.clear()
            for ahead, buffer in enumerate(self._buffers):
                self._fetch(layer + ahead, buffer)
        _, buffer, arrival = self._fetches[0]
        arrival.wait()
        yield [*self._resident[layer], self._on_host[layer].within(buffer)]
        self._fetches.popleft()
        self._fetch(layer + BUFFERS, buffer)

    def _fetch(self, layer: int, buffer: Tensor) -> None:
        """Copy a layer's experts once the work that is queued has ended. After the last come the first."""
        layer %= len(self._on_host)
        self._link.wait_stream(torch.cuda.current_stream(self._device))
        self._copy(self._on_host[layer].memory, buffer)
        self._fetches.append(_Fetch(layer, buffer, self._link.record_event()))

    def _copy(self, memory: Tensor, buffer: Tensor) -> None:
        with torch.cuda.stream(self._link):
            buffer[: len(memory)].copy_(memory, non_blocking=True)

    def _stacked(self, numbers: range, experts: Iterator[Expert], pinned: bool) -> Banks:
        banks = None
        for index, expert in enumerate(islice(experts, len(numbers))):
            banks = banks or self._empty(numbers, expert, pinned)
            for bank, matrix in zip((banks.gate_up, banks.down), expert, strict=True):
                bank.matrices.data[index] = matrix.data
                if bank.matrices.scale is not None and matrix.scale is not None:
                    bank.matrices.scale[index] = matrix.scale
        assert banks
        return banks

    def _empty(self, numbers: range, like: Expert, pinned: bool) -> Banks:
        """The scales are small, and stay on the device."""
        count = len(numbers)
        size = count * sum(matrix.data.nbytes for matrix in like)
        memory = pinned_bytes(size, self._device) if pinned else self._room(size)
        shapes = []
        for matrix in like:
            scale = None if matrix.scale is None else matrix.scale.new_empty(count, len(matrix.scale))
            shapes.append(Bank(numbers.start, Operand(matrix.data.expand(count, -1, -1), scale)))
        return Banks(memory, *shapes).within(memory)

    def _room(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
