"""The one thread that owns a shared device: it switches the models, and deals out the steps."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from inkmill.infra.queue.job import Priority
from inkmill.pipeline.errors import DeviceFault
from inkmill.worker.native.ticket import Ticket
from inkmill.worker.shared.seats import Seats
from inkmill.worker.shared.turns import Entry, Interlude, Turns

if TYPE_CHECKING:
    from inkmill.pipeline.device.arena import Arena
    from inkmill.worker.shared.backend import SeatedRunner

log = logging.getLogger(__name__)

_LINGER_SECONDS = 0.05  # The next job of the model that is in place may be on its way from the queue.


class Card:
    """`seats.load` and `run` are called on `thread`. The event loop calls the other public methods."""

    def __init__(self, open_arena: Callable[[], "Arena"], patience_seconds: float) -> None:
        self.thread = ThreadPoolExecutor(1, "device")
        self.seats = Seats(open_arena)
        self.runners: dict[str, SeatedRunner] = {}
        self._turns = Turns(patience_seconds, self.seats.fit)
        self._wake = threading.Condition()
        self._waiting: tuple[Entry, ...] = ()  # replaced under `_wake`
        self._running: list[Entry] = []
        self._interlude = Interlude()

    def submit(self, model: str, ticket: Ticket) -> None:
        with self._wake:
            self._waiting += (Entry(model, ticket, time.monotonic()),)
            self._wake.notify()

    def is_resident(self, model: str) -> bool:
        return not self.seats.arena.missing_bytes(model)

    def rivals(self, model: str) -> tuple[str, ...]:
        """The models whose weights, or whose running jobs, leave no room for this one."""
        rivals = {other for other in self.seats if not self.seats.fit([], model, other)}
        if not self.seats.fit(running := self._running, model):
            rivals |= {entry.model for entry in running}
        return tuple(sorted(rivals - {model}))

    def outranks(self, model: str, priority: Priority) -> bool:
        """Whether another model's job would keep one of this priority waiting."""
        others = {entry.ticket.priority for entry in (*self._running, *self._waiting) if entry.model != model}
        return any(other.outranks(priority) for other in others) and not self._fits_between_steps(model)

    def switch_seconds(self, model: str) -> float:
        """How long a job of this model would wait for others that have begun, and for its weights."""
        fetching = self.seats.arena.seconds_to_bring(model)
        if self._fits_between_steps(model):
            return fetching
        begun = [entry for entry in self._running if entry.model != model and entry.ticket.begun]
        return sum(map(self._seconds_left, begun)) + fetching

    def _fits_between_steps(self, model: str) -> bool:
        return bool(self.seats[model].engine.streams) and self.seats.fit(self._running, model)

    def run(self) -> None:
        sys.setswitchinterval(0.0005)  # as a runner does
        try:
            while True:
                if not self._running:
                    self._wait_for_work()
                self._admit()
                if self._running:
                    self._step()
        except Exception as error:
            log.exception("The device failed")
            fault = error if isinstance(error, DeviceFault) else DeviceFault(type(error).__name__)
            for name, runner in self.runners.items():
                runner.abandon(fault, [each.ticket for each in self._waiting if each.model == name])

    def _wait_for_work(self) -> None:
        def has_job_in_place() -> bool:
            return any(self.is_resident(entry.model) for entry in self._waiting)

        with self._wake:
            if not self._wake.wait_for(has_job_in_place, _LINGER_SECONDS):
                for runner in self.runners.values():  # Jobs that were outranked may now be claimed.
                    runner.look_for_work()
            self._wake.wait_for(lambda: self._waiting)

    def _admit(self) -> None:
        for entry in self._waiting:
            if entry.ticket.canceled:
                self._stop_waiting(entry)
                self.runners[entry.model].dismiss(entry.ticket)
        self._recall_reserves()
        while waiting := self._waiting:
            in_place = list(filter(self.is_resident, self.seats))
            due, stuck = self._turns.next_in(waiting, self._running, in_place, time.monotonic())
            if due:
                self._let_in(due)
                continue
            if stuck:
                beside = {each.model for each in self._running}
                self.seats.arena.fetch(stuck.model, beside, self.seats.job_bytes(self._running))
            return

    def _recall_reserves(self) -> None:
        """A job that only stands behind others of its model must not hold up a switch, so it asks again."""
        busy = {entry.model for entry in self._running if entry.ticket.begun}
        wanted = {entry.model for entry in self._waiting}
        for entry in self._running:
            is_reserve = entry.model in busy and not entry.ticket.begun
            if is_reserve and wanted - {entry.model} and not self.seats[entry.model].engine.streams:
                self._running = [other for other in self._running if other is not entry]
                self.runners[entry.model].give_up(entry.ticket)
                self.submit(entry.model, entry.ticket)

    def _let_in(self, entry: Entry) -> None:
        runner = self.runners[entry.model]
        beside = {each.model for each in self._running}
        began = time.monotonic()
        arena = self.seats.arena
        with runner.switching(arena.seconds_to_bring(entry.model)):
            count = arena.bring(entry.model, beside, self.seats.job_bytes([*self._running, entry]))
        ended = time.monotonic()
        if count:
            log.info("Switched", extra={"model": entry.model, "bytes": count, "seconds": ended - began})
        entry.ticket.model_seconds += ended - entry.since
        self._stop_waiting(entry)
        self._running = [*self._running, entry]
        runner.take(entry.ticket)

    def _step(self) -> None:
        speaking = [entry for entry in self._running if self.seats[entry.model].engine.streams]
        drawing = [entry for entry in self._running if not self.seats[entry.model].engine.streams]
        began = time.monotonic()
        speaks = bool(speaking)
        if speaking and drawing:
            speaks = self._interlude.goes_on(min(entry.ticket.runs_dry_at for entry in speaking) - began)
        owners = self.runners[self._turns.next_step(speaking if speaks else drawing)].advance()
        seconds = time.monotonic() - began
        if not speaks:
            self._interlude = Interlude(seconds)
        elif drawing:
            self._interlude.charge(seconds)
        self._turns.charge(owners, seconds, [*self._running, *self._waiting])
        self._running = [entry for entry in self._running if not entry.ticket.removed]

    def _stop_waiting(self, entry: Entry) -> None:
        with self._wake:
            self._waiting = tuple(other for other in self._waiting if other is not entry)

    def _seconds_left(self, entry: Entry) -> float:
        """At the job's own pace, once it has gone far enough to have one."""
        ticket = entry.ticket
        cost_left = ticket.remainder.cost_left
        if cost_left < 0.9 * ticket.cost:
            return cost_left * ticket.gpu_seconds / (ticket.cost - cost_left)
        return cost_left * self.seats[entry.model].engine.pace
