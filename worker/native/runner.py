"""The one thread that owns the device. It repeats admit, step, retire, and never waits for I/O."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from inkmill.pipeline.engine import Engine, Sample
from inkmill.pipeline.errors import DeviceFault, GenerationError
from inkmill.worker.native.scheduler import Batch, driest_first, next_batch
from inkmill.worker.native.slicer import TimeSlicer
from inkmill.worker.native.ticket import Ticket

log = logging.getLogger(__name__)


class Runner:
    """Runs tickets on an engine. Create it, and call its public methods, on the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="device", daemon=True)
        self._warm: asyncio.Future[None] = self._loop.create_future()
        self._wake = threading.Condition()
        self._tickets: tuple[Ticket, ...] = ()  # replaced under `_wake`, so that a reader needs no lock
        self._slicer = TimeSlicer()
        self._operation: tuple[float, float] | None = None  # when it began, and the seconds predicted
        self.fault: DeviceFault | None = None

    async def start(self, on_change: Callable[[], None]) -> None:
        """Start the thread, and return once the engine is warm.

        `on_change` is called on the loop after each step, and whenever a ticket starts or leaves.
        """
        self._on_change = on_change
        # Each launch lets go of the GIL, and by default would wait up to 5 ms to have it back.
        sys.setswitchinterval(0.0005)
        self._thread.start()
        await self._warm

    def submit(self, ticket: Ticket) -> None:
        with self._wake:
            if self.fault:
                raise self.fault
            self._tickets += (ticket,)
            self._wake.notify()

    def overdue(self, factor: float, floor_seconds: float) -> bool:
        """Whether the current device operation has outlasted `floor_seconds` and `factor` predictions."""
        if (operation := self._operation) is None:
            return False
        began, predicted_seconds = operation
        return time.monotonic() - began > max(floor_seconds, factor * predicted_seconds)

    def _run(self) -> None:
        try:
            self._engine.warm_up()
        except Exception as error:
            self._loop.call_soon_threadsafe(self._warm.set_exception, error)
            return
        self._loop.call_soon_threadsafe(self._warm.set_result, None)
        try:
            while True:
                with self._wake:
                    self._wake.wait_for(lambda: self._tickets)
                self._advance()
        except Exception as error:
            log.exception("The device failed")
            self._abandon(error if isinstance(error, DeviceFault) else DeviceFault(type(error).__name__))

    def _advance(self) -> Batch:
        batch = self._admit()
        self._step(batch)
        self._retire(batch)
        self._notify(self._on_change)
        return batch

    def _admit(self) -> Batch:
        for ticket in self._tickets:
            if ticket.canceled:
                self._remove(ticket)
        batch = self._next_batch()
        for ticket, _ in batch:
            if not ticket.begun:
                self._start(ticket)
        return [entry for entry in batch if not entry[0].removed]

    def _next_batch(self) -> Batch:
        engine = self._engine
        if engine.streams:
            return next_batch(driest_first(self._tickets), engine.token_budget, engine.memory_bytes)
        tickets = self._slicer.order(self._tickets)
        batch = next_batch(tickets, engine.token_budget, engine.memory_bytes)
        self._slicer.charge(tickets, batch)
        return batch

    def _start(self, ticket: Ticket) -> None:
        ticket.begun = True
        ticket.began_at = time.monotonic()
        self._notify(self._on_change)
        with self._failing(ticket), self._watched(ticket.task.cost):
            self._engine.start(ticket.task)

    def _step(self, batch: Batch) -> None:
        if not batch:
            return
        try:
            with self._watched(sum(sample.step_cost for _, sample in batch)):
                self._engine.step([sample for _, sample in batch])
        except GenerationError as error:
            if len(batch) == 1:
                self._remove(batch[0][0], error)
                return
            for ticket, sample in batch:  # one at a time, so that only the culprit fails
                if not ticket.removed:
                    self._step([(ticket, sample)])
            return
        for ticket, _ in batch:
            ticket.largest_batch = max(ticket.largest_batch, len(batch))

    def _retire(self, batch: Batch) -> None:
        for ticket, sample in batch:
            if (sample.step == sample.steps or ticket.watched) and not ticket.removed:
                with self._failing(ticket):
                    self._deliver(ticket, sample)
        delivered = {ticket for ticket, sample in batch if sample.step == sample.steps}
        for ticket in self._tickets:
            if ticket in delivered and ticket.computed:
                self._remove(ticket)

    def _deliver(self, ticket: Ticket, sample: Sample) -> None:
        if sample.step == sample.steps:
            with self._watched(ticket.task.cost):
                frame = self._engine.finish(sample)
            ticket.delivered_at = time.monotonic()
            self._notify(lambda: ticket.results.put_nowait((sample.index, frame)))
        elif ticket.watched and sample.tokens and sample is ticket.stalest:
            ticket.watched = False
            ticket.previewed_steps[sample.index] = sample.step
            if preview := self._engine.preview(sample):  # Speech has none.
                ticket.preview = sample.index, sample.step, preview

    def _remove(self, ticket: Ticket, error: Exception | None = None) -> None:
        ticket.removed = True
        self._engine.release(ticket.task)
        with self._wake:
            self._tickets = tuple(other for other in self._tickets if other is not ticket)
        self._notify(lambda: ticket.results.put_nowait(error))

    def _abandon(self, fault: DeviceFault) -> None:
        with self._wake:
            self.fault, tickets, self._tickets = fault, self._tickets, ()
        for ticket in tickets:
            self._loop.call_soon_threadsafe(ticket.results.put_nowait, fault)
        self._notify(self._on_change)

    def _notify(self, callback: Callable[[], None]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback)

    @contextmanager
    def _failing(self, ticket: Ticket) -> Iterator[None]:
        try:
            yield
        except GenerationError as error:
            self._remove(ticket, error)

    @contextmanager
    def _watched(self, cost: float) -> Iterator[None]:
        self._operation = (time.monotonic(), cost * self._engine.pace)
        try:
            yield
        finally:
            self._operation = None
