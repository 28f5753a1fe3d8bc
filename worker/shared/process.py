"""One process for several models. To the queue each is a worker, with its own claims and reports."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from inkmill.infra.queue.fleet import WorkerState
from inkmill.infra.queue.leases import Leases
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Model, NativeModel
from inkmill.worker.backend import Backend
from inkmill.worker.native.host_memory import bound_kernel_caches
from inkmill.worker.process import Worker, set_up_process
from inkmill.worker.shared.backend import SharedBackend
from inkmill.worker.shared.card import Card

if TYPE_CHECKING:
    from inkmill.pipeline.device.arena import Arena

log = logging.getLogger(__name__)


class Served(NamedTuple):
    """What a worker with this model alone would be given."""

    model: Model
    source: str
    options: EngineOptions
    settings: Settings


class _NotLoaded(Exception):
    """This model failed to load, and the others go on."""


class SharedWorker:
    def __init__(
        self, served: Sequence[Served], open_arena: Callable[[], "Arena"], database: Database
    ) -> None:
        self._served = served
        self._database = database
        self._settings = served[0].settings
        self.card = Card(open_arena, self._settings.switch_wait_seconds)
        self._members = [_Member(self, each, database) for each in served]
        self._loading: asyncio.Task[None] | None = None

    async def run(self, ready_file: Path | None = None) -> bool:
        """Like `Worker.run`. It raises SetupError only if no model can be loaded."""
        stop, probes = set_up_process(self._settings, self._state)
        await self._database.open()

        async def serve(member: _Member) -> bool:
            try:
                is_sound = await member.serve(stop, probes, ready_file)
            except _NotLoaded:
                self._members.remove(member)
                return True
            stop.set()
            return is_sound

        return all(await asyncio.gather(*map(serve, self._members)))

    async def seat(self, model: str, leases: Leases) -> Backend:
        """Return once all the models are warm, since no graph can be recorded beside running jobs."""
        self._loading = self._loading or asyncio.create_task(self._load())
        await asyncio.shield(self._loading)
        if model not in self.card.seats:
            raise _NotLoaded
        backend = SharedBackend(self.card, model, leases, self._settings.hang_seconds)
        if all(seat.runner for seat in self.card.seats.values()):
            self.card.thread.submit(self.card.run)
        return backend

    async def _load(self) -> None:
        bound_kernel_caches()
        models = [(cast(NativeModel, each.model), each.options) for each in self._served]
        failures = await asyncio.wrap_future(self.card.thread.submit(self.card.load, models))
        for name, error in failures.items():
            log.error("A model cannot be loaded", extra={"model": name, "cause": str(error)[:500]})
        if not self.card.seats:
            raise SetupError(" ".join(f"{name}: {error}" for name, error in failures.items()))

    def _state(self) -> WorkerState:
        """The state of the member that is least well."""
        order = (WorkerState.HUNG, WorkerState.DRAINING, WorkerState.LOADING, WorkerState.BUSY)
        states = {member.state for member in self._members}
        return next((state for state in order if state in states), WorkerState.IDLE)


class _Member(Worker):
    def __init__(self, process: SharedWorker, served: Served, database: Database) -> None:
        super().__init__(served.model, served.source, served.options, database, served.settings)
        self._process = process

    async def _load(self, leases: Leases) -> Backend:
        backend = await self._process.seat(self._name, leases)
        await self._note_weights()
        return backend

    @property
    def _switch_seconds(self) -> float:
        return round(self._process.card.switch_seconds(self._name), 3) if self._work_loop else 0
