"""Shows the fleet which of a worker's models failed to load, and why, while the others are served."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from inkmill.infra.errors import Unavailable
from inkmill.infra.outages import repeat
from inkmill.infra.queue.fleet import Fleet, WorkerReport, WorkerState
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.worker.identity import new_identity

log = logging.getLogger(__name__)

_MOST_CHARACTERS = 500


class Failures:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._fleet = Fleet(database, settings)
        self._beat_seconds = settings.beat_seconds
        self._reports: list[WorkerReport] = []
        self._added = asyncio.Event()

    def __str__(self) -> str:
        return " ".join(f"{report.model}: {report.fault}" for report in self._reports)

    def add(self, model: str, fault: str) -> None:
        report = WorkerReport(
            **new_identity(),
            model=model,
            state=WorkerState.FAILED,
            resident=False,
            fault=fault[:_MOST_CHARACTERS],
            jobs=0,
            device=None,
            precision=None,
            uptime_seconds=0,
        )
        log.error("A model cannot be loaded", extra={"model": model, "cause": report.fault})
        self._reports.append(report)
        self._added.set()

    @asynccontextmanager
    async def reported(self) -> AsyncIterator[None]:
        reporting = asyncio.create_task(repeat(self._report, self._beat_seconds, self._added))
        try:
            yield
        finally:
            reporting.cancel()
            with suppress(Unavailable, TimeoutError):  # The reports go stale instead.
                async with asyncio.timeout(0.2):
                    for report in self._reports:
                        await self._fleet.leave(report.id, report.model)

    async def _report(self) -> None:
        for report in self._reports:
            await self._fleet.report(report)
