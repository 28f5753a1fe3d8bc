"""A worker's life: join the fleet, load the model or find its upstream, run the work loop, leave."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

from inkmill.infra.errors import Unavailable
from inkmill.infra.outages import persist, repeat
from inkmill.infra.queue.fleet import Fleet, ModelCard, WorkerReport, WorkerState
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.queue.leases import Leases
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.settings import Settings
from inkmill.infra.store import StoreAway, open_store
from inkmill.infra.store.destinations import Destinations
from inkmill.infra.store.installation import Installation, refusal_of_store
from inkmill.pipeline.engine import EngineOptions, Provenance
from inkmill.pipeline.family import CalibratedModel, Model, NativeModel
from inkmill.pipeline.forwarded.model import Forwardable
from inkmill.worker.attempt import Services
from inkmill.worker.backend import Backend
from inkmill.worker.forwarding import ForwardingBackend
from inkmill.worker.health import Probes
from inkmill.worker.identity import new_identity
from inkmill.worker.loop import WorkLoop
from inkmill.worker.moderation import Moderator
from inkmill.worker.native.backend import NativeBackend
from inkmill.worker.native.host_memory import RETURN_SECONDS, bound_kernel_caches, return_freed_memory
from inkmill.worker.signing import Signer, SigningLeases

log = logging.getLogger(__name__)

_THREADS = 24  # reads that wait on the store must leave room for preparing and encoding


def set_up_process(settings: Settings, state: Callable[[], WorkerState]) -> tuple[asyncio.Event, Probes]:
    """Gives the event that a signal sets, and the probes, which answer from now on."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    probes = Probes(state, settings.hang_seconds)
    if settings.health_port:
        probes.serve(settings.health_port)
    return stop, probes


class Worker:
    """One worker process, which serves one model."""

    def __init__(
        self, model: Model, source: str, options: EngineOptions, database: Database, settings: Settings
    ) -> None:
        """`source` is what an API needs, with the family, to open the same model."""
        self._identity = new_identity()
        self._id = self._identity["id"]
        self._model = model
        self._source = source
        self._name = options.model_name
        self._options = options
        self._database = database
        self._settings = settings
        self._store = open_store(settings)
        self._fleet = Fleet(database, settings)
        self._born = time.monotonic()
        self._provenance: Provenance | None = None
        self._work_loop: WorkLoop | None = None

    async def run(self, ready_file: Path | None = None) -> bool:
        """Returns whether it ended because it was asked to. Raises Misconfigured and SetupError."""
        stop, probes = set_up_process(self._settings, lambda: self.state)
        await self._database.open()
        return await self.serve(stop, probes, ready_file)

    async def serve(self, stop: asyncio.Event, probes: Probes, ready_file: Path | None) -> bool:
        settings = self._settings
        channels = [Key.MODEL_NEWS(self._name), Key.WORKER_NEWS(self._id)]
        beats = (probes.beat, self._report, JobQueue(self._database, settings).reap)
        chores = [asyncio.create_task(repeat(chore, settings.beat_seconds)) for chore in beats]
        chores.append(asyncio.create_task(self._database.listen(channels, self._hear)))
        starting, stopped = asyncio.create_task(self._start()), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([starting, stopped], return_when=asyncio.FIRST_COMPLETED)
            if ready_file and self._work_loop:
                await asyncio.to_thread(ready_file.touch)
            if self._provenance and self._provenance.device == "cpu":
                chores.append(asyncio.create_task(repeat(return_freed_memory, RETURN_SECONDS)))
            return await starting.result().work(stop) if starting.done() else True
        finally:
            for task in (*chores, starting, stopped):
                task.cancel()
            with suppress(Unavailable, TimeoutError):  # its report goes stale instead
                async with asyncio.timeout(0.2):
                    await self._fleet.leave(self._id, self._name)

    async def _start(self) -> WorkLoop:
        is_paired = await persist(self._join_installation)  # before the load, which may take minutes
        log.info("Loading", extra={"worker": self._id, "model": self._name})
        settings = self._settings
        signer = await asyncio.to_thread(Signer, settings) if settings.signing_certificate else None
        leases = (SigningLeases if signer else Leases)(
            self._database,
            self._id,
            self._name,
            settings.lease_seconds,
            native=not settings.upstream,
            moderates_all=settings.moderation_url is not None,
        )
        services = Services(
            backend=await self._load(leases),
            leases=leases,
            store=self._store,
            destinations=Destinations(self._database, self._store, JobQueue(self._database, settings)),
            moderator=Moderator(self._database, settings),
            settings=settings,
            signer=signer,
        )
        work_loop = WorkLoop(services)
        await work_loop.start()
        gc.freeze()  # Otherwise a full collection would stop the device for 0.2 s while it walked torch.

        self._provenance = made = work_loop.backend.provenance
        card = ModelCard(
            revision=made.revision,
            device=made.device,
            precision=made.precision,
            pace=work_loop.backend.pace,
            start_seconds=round(time.monotonic() - self._born, 1),
        )
        await persist(partial(self._fleet.publish_card, self._name, card))
        if not is_paired and not await persist(self._join_installation):
            log.info("Waiting for an API to start on this Redis")
            while not await persist(self._join_installation):  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        self._work_loop = work_loop
        await persist(self._report)
        log.info("Ready", extra={"worker": self._id, "device": card.device, "seconds": card.start_seconds})
        return work_loop

    async def _join_installation(self) -> bool:
        """False if no API has started yet. Raises Misconfigured if the store is not the API's."""
        installation = Installation(self._database, self._store, JobQueue(self._database, self._settings))
        try:
            return await installation.join(may_found=False)
        except StoreAway as outage:
            if outage.lasting:
                raise refusal_of_store(outage) from None
            raise

    async def _load(self, leases: Leases) -> Backend:
        if self._settings.upstream and isinstance(self._model, Forwardable):
            return ForwardingBackend(self._model.forwarded(), leases, self._settings)
        bound_kernel_caches()
        engine = await asyncio.to_thread(cast(NativeModel, self._model).load, self._options)
        await self._note_weights()
        return NativeBackend(engine, leases, self._settings.hang_seconds)

    async def _note_weights(self) -> None:
        if isinstance(self._model, CalibratedModel):
            await persist(partial(asyncio.to_thread, self._model.note_weights))

    @property
    def state(self) -> WorkerState:
        return self._work_loop.state if self._work_loop else WorkerState.LOADING

    def _hear(self, channel: str, news: str | None) -> None:
        if self._work_loop:
            self._work_loop.hear(news)

    async def _report(self) -> None:
        await self._fleet.report(await self._describe())

    async def _describe(self) -> WorkerReport:
        made = self._provenance
        return WorkerReport(
            **self._identity,
            model=self._name,
            family=self._settings.family or self._model.family,
            source=self._source,
            revision=self._settings.revision,
            native=not self._settings.upstream,
            state=self.state,
            jobs=self._work_loop.jobs if self._work_loop else 0,
            device=made.device if made else None,
            precision=made.precision if made else None,
            uptime_seconds=round(time.monotonic() - self._born, 1),
        )
