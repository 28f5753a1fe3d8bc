"""One process for several models. To the queue each is a worker, with its own claims and reports."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from inkmill.infra.queue.fleet import WorkerReport, WorkerState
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
        for model, fault in faults.items():
            self._failures.add(model, fault)
        self._refusals: dict[str, asyncio.Future[None]] = {}  # Each is done once its model has failed.
        self._loading: asyncio.Future[None] | None = None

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
            are_sound = await asyncio.gather(*map(serve, self._members))
        if not self._members:
            raise SetupError(str(self._failures))
        return all(are_sound)

    async def seat(self, model: str, leases: Leases) -> Backend:
        """Return once all the models are warm, since no graph can be recorded beside running jobs."""
        self._loading = self._loading or self._start_loading()
        await asyncio.wait([self._loading, self._refusals[model]], return_when=asyncio.FIRST_COMPLETED)
        if self._refusals[model].done():
            raise _NotLoaded
        self._loading.result()
        backend = SharedBackend(self.card, model, leases, self._settings.hang_seconds)
        if len(self.card.runners) == len(self.card.seats):
            self.card.thread.submit(self.card.run)
        return backend

    def _start_loading(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        self._refusals = {each.options.model_name: loop.create_future() for each in self._served}

        def refuse(model: str, fault: str) -> None:
            self._failures.add(model, fault)
            self._refusals[model].set_result(None)

        def on_fault(model: str, fault: str) -> None:
            loop.call_soon_threadsafe(refuse, model, fault)

        bound_kernel_caches()
        models = [(cast(NativeModel, each.model), each.options) for each in self._served]
        return loop.run_in_executor(self.card.thread, self.card.seats.load, models, on_fault)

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

    async def _describe(self) -> WorkerReport:
        report = await super()._describe()
        if not self._work_loop:
            return report.model_copy(update={"switch_seconds": 0.0, "resident": False})
        card = self._process.card
        sharing = {
            "switch_seconds": round(card.switch_seconds(self._name), 3),
            "rivals": card.rivals(self._name),
            "patience_seconds": self._settings.switch_wait_seconds,
            "resident": card.is_resident(self._name),
        }
        return report.model_copy(update=sharing)
