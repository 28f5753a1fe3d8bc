"""Loads several models onto one device, and counts what they and their jobs need of its memory."""

import gc
import logging
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from inkmill.pipeline.device.gpus import gib
from inkmill.pipeline.engine import Engine, EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import NativeModel
from inkmill.worker.shared.turns import Entry

if TYPE_CHECKING:
    from inkmill.pipeline.device.arena import Arena

log = logging.getLogger(__name__)

CACHES_SHARE = 1 / 24  # of a GPU, for all the models' caches together
_USUAL_JOB_BYTES = 2**30
_SMALLER = "Raise --memory-gib or, for a picture model, try --offload or --precision int8."


@dataclass(frozen=True)
class Seat:
    """A model that has been loaded."""

    engine: Engine
    workspace_bytes: int  # what its running operation needs, beside its jobs' own memory


class Seats(UserDict[str, Seat]):
    """The models by their names. Once the device's thread has loaded them, any thread may read."""

    def __init__(self, open_arena: Callable[[], "Arena"]) -> None:
        super().__init__()
        self._open_arena = open_arena
        self._caches_bytes = 0

    def load(
        self, models: Sequence[tuple[NativeModel, EngineOptions]], on_fault: Callable[[str, str], None]
    ) -> None:
        """Load and warm each model. `on_fault` hears at once of each that fails, with the cause."""

        @contextmanager
        def trying(name: str) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                on_fault(name, str(error) or type(error).__name__)

        checked = []
        for model, options in models:
            with trying(options.model_name):
                model.check_device(options)
                checked.append((model, options))
        self.arena = self._open_arena()
        if self.arena.on_gpu:
            self._caches_bytes = int(CACHES_SHARE * self.arena.budget_bytes)
        for model, options in checked:
            with trying(options.model_name):
                self._load(model, self._fitted(options, len(checked)))
            gc.collect()  # What a failed load held must not count against the next model.
        self.arena.measure()
        for name in list(self):
            with trying(name):
                self._give_room(name)
        if self:
            self._prepare_turns()

    def fit(self, entries: Sequence[Entry], *more_models: str) -> bool:
        weight_bytes = self.arena.weight_bytes({*more_models, *(entry.model for entry in entries)})
        return weight_bytes + self.job_bytes(entries) <= self.arena.budget_bytes

    def job_bytes(self, entries: Sequence[Entry]) -> int:
        held = dict.fromkeys((entry.model for entry in entries), 0)
        for entry in entries:
            held[entry.model] += entry.ticket.task.memory_bytes
        return self._reserved_bytes(held)

    def _fitted(self, options: EngineOptions, models: int) -> EngineOptions:
        if not self.arena.on_gpu:
            return replace(options, memory_gib=None)
        return replace(options, cache_gib=min(options.cache_gib, self._caches_bytes / models / 2**30))

    def _give_room(self, name: str) -> None:
        """Tell an engine what its jobs may hold, now that every model's graphs are there to stay."""
        arena, seat = self.arena, self[name]
        room = arena.budget_bytes - arena.weight_bytes([name]) - self._caches_bytes - seat.workspace_bytes
        if room < 0:
            del self[name]
            arena.remove(name)
            raise SetupError(f"It lacks {gib(-room)} on this device. {_SMALLER}")
        if arena.on_gpu:
            seat.engine.memory_bytes = room

    def _prepare_turns(self) -> None:
        arena = self.arena
        needed = self._reserved_bytes({name: _USUAL_JOB_BYTES // len(self) for name in self})
        weight_bytes = arena.weight_bytes(self)
        take_turns = weight_bytes + needed > arena.budget_bytes
        if take_turns:
            arena.save_all()
        sizes = {"weights": gib(weight_bytes), "jobs": gib(needed), "budget": gib(arena.budget_bytes)}
        log.info("The models take turns" if take_turns else "The models stay resident", extra=sizes)

    def _load(self, model: NativeModel, options: EngineOptions) -> None:
        arena, name = self.arena, options.model_name
        with arena.adding(name):
            engine = model.load(options)
            room_bytes = arena.room_bytes()
            if room_bytes < 0:
                raise SetupError(f"Its weights alone lack {gib(-room_bytes)} on this device. {_SMALLER}")
            spared_bytes = max(0, room_bytes - engine.memory_bytes) + 3 * _USUAL_JOB_BYTES
            arena.bring(name, [], spared_bytes if arena.on_gpu else 0)
            engine.warm_up()
        # The graphs that it has just recorded are there to stay, and so are no part of its workspace.
        workspace_bytes = max(0, arena.room_bytes() - engine.memory_bytes)
        self[name] = Seat(engine, workspace_bytes if arena.on_gpu else 0)

    def _reserved_bytes(self, held: dict[str, int]) -> int:
        """What the device needs beside weights, when each model's jobs ask for so much."""
        if not self.arena.on_gpu:
            return 0
        workspace = max((self[name].workspace_bytes for name in held), default=0)
        jobs = sum(min(count, self[name].engine.memory_bytes) for name, count in held.items())
        return self._caches_bytes + workspace + jobs
