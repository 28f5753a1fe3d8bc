"""The one thread that owns a shared device: it loads the models, switches them, and deals out the steps."""

import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from inkmill.pipeline.device.gpus import gib
from inkmill.pipeline.engine import Engine, EngineOptions
from inkmill.pipeline.errors import DeviceFault, SetupError
from inkmill.pipeline.family import NativeModel
from inkmill.worker.native.ticket import Ticket
from inkmill.worker.shared.turns import Entry, Interlude, Turns

if TYPE_CHECKING:
    from inkmill.pipeline.device.arena import Arena
    from inkmill.worker.shared.backend import SeatedRunner

log = logging.getLogger(__name__)

CACHES_SHARE = 1 / 24  # of a GPU, for all the models' caches together
_USUAL_JOB_BYTES = 2**30
_LINGER_SECONDS = 0.05  # The next job of the model that is in place may be on its way from the queue.
_SMALLER = "Try --offload, --precision int8 or a larger --memory-gib."


@dataclass
class Seat:
    """A model that has been loaded."""

    engine: Engine
    workspace_bytes: int  # what its running operation needs, beside its jobs' own memory
    runner: "SeatedRunner | None" = None


class Card:
    """`load` and `run` are called on `thread`. The event loop calls `submit` and `switch_seconds`."""

    def __init__(self, open_arena: Callable[[], "Arena"], patience_seconds: float) -> None:
        self.thread = ThreadPoolExecutor(1, "device")
        self.seats: dict[str, Seat] = {}
        self._open_arena = open_arena
        self._patience_seconds = patience_seconds
        self._turns = Turns(patience_seconds, self._fit)
        self._wake = threading.Condition()
        self._waiting: tuple[Entry, ...] = ()  # replaced under `_wake`
        self._running: list[Entry] = []
        self._caches_bytes = 0
        self._interlude = Interlude()

    def load(self, models: Sequence[tuple[NativeModel, EngineOptions]]) -> dict[str, str]:
        """Load and warm each model. Gives the cause for each that failed."""
        self._arena = arena = self._open_arena()
        if arena.on_gpu:
            self._caches_bytes = int(CACHES_SHARE * arena.budget_bytes)
        faults = {}
        for model, options in models:
            if arena.on_gpu:
                cache_gib = min(options.cache_gib, self._caches_bytes / len(models) / 2**30)
                options = replace(options, cache_gib=cache_gib)
            else:
                options = replace(options, memory_gib=None)
            try:
                self._load(model, options)
            except Exception as error:
                faults[options.model_name] = str(error) or type(error).__name__
            gc.collect()  # What a failed load held must not count against the next model.
        arena.measure()
        for name, seat in list(self.seats.items()):
            room = arena.budget_bytes - arena.weight_bytes([name]) - self._caches_bytes - seat.workspace_bytes
            if room < 0:
                faults[name] = f"It lacks {gib(-room)} on this device. {_SMALLER}"
                del self.seats[name]
                arena.remove(name)
            elif arena.on_gpu:
                seat.engine.memory_bytes = room
        needed = self._reserved_bytes({name: _USUAL_JOB_BYTES // len(self.seats) for name in self.seats})
        weight_bytes = arena.weight_bytes(self.seats)
        take_turns = weight_bytes + needed > arena.budget_bytes
        if self.seats and take_turns:
            arena.save_all()
        sizes = {"weights": gib(weight_bytes), "jobs": gib(needed), "budget": gib(arena.budget_bytes)}
        log.info("The models take turns" if take_turns else "The models stay resident", extra=sizes)
        return faults

    def _load(self, model: NativeModel, options: EngineOptions) -> None:
        arena, name = self._arena, options.model_name
        with arena.adding(name):
            engine = model.load(options)
            room_bytes = arena.room_bytes()
            if room_bytes < 0:
                raise SetupError(f"Its weights alone lack {gib(-room_bytes)} on this device. {_SMALLER}")
            workspace_bytes = max(0, room_bytes - engine.memory_bytes) if arena.on_gpu else 0
            arena.bring(name, [], workspace_bytes + 3 * _USUAL_JOB_BYTES if arena.on_gpu else 0)
            engine.warm_up()
        arena.measure()
        self.seats[name] = Seat(engine, workspace_bytes)

    def submit(self, model: str, ticket: Ticket) -> None:
        with self._wake:
            self._waiting += (Entry(model, ticket, time.monotonic()),)
            self._wake.notify()

    def switch_seconds(self, model: str) -> float:
        """How long a new job of this model would wait for the others' jobs, and for its weights."""
        missing_bytes = self._arena.missing_bytes(model)
        if self.seats[model].engine.streams and not missing_bytes:
            return 0  # It is served between their steps.
        running = sum(self._seconds_left(entry) for entry in self._running if entry.model != model)
        passing = sum(self._seconds_left(entry) for entry in self._waiting if entry.model != model)
        return running + min(passing, self._patience_seconds) + missing_bytes / self._arena.bytes_per_second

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
            for name in self.seats:
                self._runner(name).abandon(
                    fault, [each.ticket for each in self._waiting if each.model == name]
                )

    def _wait_for_work(self) -> None:
        def has_job_in_place() -> bool:
            return any(not self._arena.missing_bytes(entry.model) for entry in self._waiting)

        with self._wake:
            self._wake.wait_for(has_job_in_place, _LINGER_SECONDS)
            self._wake.wait_for(lambda: self._waiting)

    def _admit(self) -> None:
        for entry in self._waiting:
            if entry.ticket.canceled:
                self._stop_waiting(entry)
                self._runner(entry.model).dismiss(entry.ticket)
        while waiting := self._waiting:
            in_place = [name for name in self.seats if not self._arena.missing_bytes(name)]
            due, stuck = self._turns.next_in(waiting, self._running, in_place, time.monotonic())
            if due:
                self._let_in(due)
                continue
            if stuck:
                beside = {each.model for each in self._running}
                self._arena.fetch(stuck.model, beside, self._job_bytes(self._running))
            return

    def _let_in(self, entry: Entry) -> None:
        runner = self._runner(entry.model)
        beside = {each.model for each in self._running}
        began = time.monotonic()
        with runner.switching(self._arena.missing_bytes(entry.model) / self._arena.bytes_per_second):
            count = self._arena.bring(entry.model, beside, self._job_bytes([*self._running, entry]))
        ended = time.monotonic()
        if count:
            log.info("Switched", extra={"model": entry.model, "bytes": count, "seconds": ended - began})
        entry.ticket.model_seconds = ended - entry.since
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
        owners = self._runner(self._turns.next_step(speaking if speaks else drawing)).advance()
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
        return entry.ticket.remainder.cost_left * self.seats[entry.model].engine.pace

    def _runner(self, model: str) -> "SeatedRunner":
        runner = self.seats[model].runner
        assert runner
        return runner

    def _fit(self, entries: Sequence[Entry]) -> bool:
        weight_bytes = self._arena.weight_bytes({entry.model for entry in entries})
        return weight_bytes + self._job_bytes(entries) <= self._arena.budget_bytes

    def _job_bytes(self, entries: Sequence[Entry]) -> int:
        held = dict.fromkeys((entry.model for entry in entries), 0)
        for entry in entries:
            held[entry.model] += entry.ticket.task.memory_bytes
        return self._reserved_bytes(held)

    def _reserved_bytes(self, held: dict[str, int]) -> int:
        """What the device needs beside weights, when each model's jobs ask for so much."""
        if not self._arena.on_gpu:
            return 0
        workspace = max((self.seats[name].workspace_bytes for name in held), default=0)
        jobs = sum(min(count, self.seats[name].engine.memory_bytes) for name, count in held.items())
        return self._caches_bytes + workspace + jobs
