"""A worker's life: join the fleet, load the model or find its upstream, run the work loop, leave."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import cast

from inkmill.infra.database import Database
from inkmill.infra.errors import Unavailable
from inkmill.infra.fleet import Fleet, ModelCard, WorkerReport, WorkerState
from inkmill.infra.keyspace import Key
from inkmill.infra.leases import Leases
from inkmill.infra.outages import persist, repeat
from inkmill.infra.queue import JobQueue
from inkmill.infra.settings import Settings
from inkmill.infra.store import open_store
from inkmill.infra.store.probe import find_probe
from inkmill.pipeline.engine import EngineOptions, Provenance
from inkmill.pipeline.family import Model, NativeModel
from inkmill.pipeline.forwarded.model import ForwardedModel
from inkmill.worker.backend import Backend
from inkmill.worker.forwarding import ForwardingBackend
from inkmill.worker.host_memory import RETURN_SECONDS, bound_kernel_caches, return_freed_memory
from inkmill.worker.loop import WorkLoop
from inkmill.worker.native import NativeBackend
from inkmill.worker.probes import Probes

log = logging.getLogger(__name__)

_THREADS = 24  # uploads that wait on the store must leave room for preparing and encoding


class Worker:
    def __init__(
        self, model: Model, source: str, options: EngineOptions, database: Database, settings: Settings
    ) -> None:
        """`source` is what an API needs, with the family, to open the same model."""
        self._id = f"worker_{secrets.token_hex(6)}"
        self._model = model
        self._source = source
        self._name = options.model_name
        self._options = options
        self._database = database
        self._settings = settings
        self._store = open_store(settings)
        self._fleet = Fleet(database, settings)
        self._born = time.monotonic()
        self._version = version("inkmill")
        self._provenance: Provenance | None = None
        self._work_loop: WorkLoop | None = None

    async def run(self) -> bool:
        """Returns whether it ended because it was asked to. Raises Misconfigured and SetupError."""
        loop, stop, settings = asyncio.get_running_loop(), asyncio.Event(), self._settings
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        probes = Probes(lambda: self._state, settings.hang_seconds)
        if settings.health_port:
            probes.serve(settings.health_port)
        await self._database.open()

        channels = [Key.MODEL_NEWS(self._name), Key.WORKER_NEWS(self._id)]
        beats = (probes.beat, self._report, JobQueue(self._database, settings).reap)
        chores = [asyncio.create_task(repeat(chore, settings.beat_seconds)) for chore in beats]
        chores.append(asyncio.create_task(self._database.listen(channels, self._hear)))
        starting, stopped = asyncio.create_task(self._start()), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([starting, stopped], return_when=asyncio.FIRST_COMPLETED)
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
        find = partial(find_probe, self._database, self._store)
        shares_store = await persist(find)  # before the load, which may take minutes
        log.info("Loading", extra={"worker": self._id, "model": self._name})
        leases = Leases(self._database, self._id, self._name, self._settings.lease_seconds)
        work_loop = WorkLoop(await self._load(leases), leases, self._store, self._settings)
        await work_loop.start()

        self._provenance = made = work_loop.backend.provenance
        card = ModelCard(
            revision=made.revision,
            device=made.device,
            precision=made.precision,
            pace=work_loop.backend.pace,
            start_seconds=round(time.monotonic() - self._born, 1),
        )
        await persist(partial(self._fleet.publish_card, self._name, card))
        if not shares_store:
            log.info("Waiting for an API to start on this Redis")
        while not shares_store and not await persist(find):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        self._work_loop = work_loop
        await persist(self._report)
        log.info("Ready", extra={"worker": self._id, "device": card.device, "seconds": card.start_seconds})
        return work_loop

    async def _load(self, leases: Leases) -> Backend:
        if isinstance(self._model, ForwardedModel):
            return ForwardingBackend(self._model, leases, self._settings)
        bound_kernel_caches()
        engine = await asyncio.to_thread(cast(NativeModel, self._model).load, self._options)
        return NativeBackend(engine, leases, self._settings.hang_seconds)

    @property
    def _state(self) -> WorkerState:
        return self._work_loop.state if self._work_loop else WorkerState.LOADING

    def _hear(self, channel: str, news: str | None) -> None:
        if self._work_loop:
            self._work_loop.hear(news)

    async def _report(self) -> None:
        made = self._provenance
        await self._fleet.report(
            WorkerReport(
                id=self._id,
                model=self._name,
                family=self._settings.family or self._model.family,
                source=self._source,
                revision=self._settings.revision,
                state=self._state,
                jobs=self._work_loop.jobs if self._work_loop else 0,
                device=made.device if made else None,
                precision=made.precision if made else None,
                version=self._version,
                uptime_seconds=round(time.monotonic() - self._born, 1),
                host=socket.gethostname(),
                pid=os.getpid(),
            )
        )
