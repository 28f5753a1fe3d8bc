"""One process for several models. To the queue each is a worker, with its own claims and reports."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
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
from inkmill.worker.shared.failures import Failures

if TYPE_CHECKING:
    from inkmill.pipeline.device.arena import Arena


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
        self,
        served: Sequence[Served],
        faults: Mapping[str, str],
        open_arena: Callable[[], "Arena"],
        database: Database,
    ) -> None:
        """`faults` says why each other model could not be opened."""
        self._served = served
        self._database = database
        self._settings = served[0].settings
        self.card = Card(open_arena, self._settings.switch_wait_seconds)
        self._members = [_Member(self, each, database) for each in served]
        self._failures = Failures(database, self._settings)
        self._failures.add(faults)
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

        async with self._failures.reported():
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
        faults = await asyncio.wrap_future(self.card.thread.submit(self.card.load, models))
        if not self.card.seats:
            raise SetupError(" ".join(f"{name}: {fault}" for name, fault in faults.items()))
        self._failures.add(faults)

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
