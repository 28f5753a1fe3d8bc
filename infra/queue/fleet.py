"""Which workers there are, how much work waits for them, and how many there should be."""

import math
from collections.abc import Sequence
from enum import StrEnum

from inkmill.infra.queue.job import Record
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.settings import Settings

_SMALL_FLEET = 16  # busy workers, up to which --target-utilization holds as it is given


class WorkerState(StrEnum):
    LOADING = "loading"
    IDLE = "idle"
    BUSY = "busy"
    DRAINING = "draining"
    HUNG = "hung"
    FAILED = "failed"  # Its model did not load, and its process goes on serving others.

    @property
    def ready(self) -> bool:
        return self in (WorkerState.IDLE, WorkerState.BUSY)


class WorkerReport(Record):
    id: str
    model: str
    state: WorkerState
    jobs: int
    device: str | None
    precision: str | None
    version: str
    uptime_seconds: float
    host: str | None
    pid: int | None
    # What an API needs to serve a model that nobody declared to it.
    family: str | None = None
    source: str | None = None
    revision: str | None = None
    native: bool = True  # It runs the model itself, and has no upstream.
    # If its device is shared: how soon the model could be in place, which others it takes turns with, and
    # for how long their jobs may pass its own.
    switch_seconds: float | None = None
    rivals: tuple[str, ...] = ()
    patience_seconds: float = 0
    resident: bool = True  # All its weights are on the device.
    fault: str | None = None  # Why it failed.


class ModelCard(Record):
    """What a model's latest worker measured. It outlasts the worker."""

    revision: str | None
    device: str
    precision: str
    pace: float  # seconds on that device for one unit of cost
    start_seconds: float


class Load(Record):
    queued: int
    running: int
    ready_workers: int
    backlog_seconds: float  # GPU-seconds in waiting jobs, and what running ones have left
    arriving_seconds_per_second: float

    def plus(self, other: "Load") -> "Load":
        """The load on workers that serve both models."""
        summed = ("queued", "running", "backlog_seconds", "arriving_seconds_per_second")
        return self.model_copy(update={name: getattr(self, name) + getattr(other, name) for name in summed})

    def desired_workers(self, target_utilization: float, target_wait_seconds: float) -> int:
        """Enough to keep up with arrivals, with some to spare, and to clear the waiting jobs in time."""
        unfinished = self.queued + self.running
        if not unfinished:
            return 0
        busy = self.arriving_seconds_per_second
        # Chance swings in a load grow only with its square root, so a large fleet needs a smaller reserve.
        spare = (1 / target_utilization - 1) * min(busy, math.sqrt(_SMALL_FLEET * busy))
        waiting_seconds = self.backlog_seconds * self.queued / unfinished
        wanted = math.ceil(busy + spare + waiting_seconds / target_wait_seconds)
        return min(max(1, wanted), unfinished)


class Fleet:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings

    async def report(self, worker: WorkerReport) -> None:
        await self._database.script(
            "report",
            id=worker.id,
            model=worker.model,
            report=worker.model_dump_json(),
            state=worker.state,
            ready=worker.state.ready,
            native=worker.native,
            switch_seconds=worker.switch_seconds,
            rivals=worker.rivals,
            patience_seconds=worker.patience_seconds,
            resident=worker.resident,
            host=worker.host,
            pid=worker.pid,
            lease_seconds=self._settings.lease_seconds,
        )

    async def leave(self, worker_id: str, model: str) -> None:
        await self._database.script("report", id=worker_id, model=model)

    async def publish_card(self, model: str, card: ModelCard) -> None:
        await self._database.script("card", model=model, card=card.model_dump_json(), pace=card.pace)

    async def card(self, model: str) -> ModelCard | None:
        stored = await self._database.command("HGET", Key.CARDS(), model)
        return ModelCard.model_validate_json(stored) if stored else None

    async def carded_models(self) -> list[str]:
        """Every model that has ever had a worker."""
        return sorted(await self._database.command("HKEYS", Key.CARDS()))

    async def survey(self, models: Sequence[str]) -> tuple[list[WorkerReport], dict[str, Load]]:
        workers, loads = await self._database.script(
            "fleet", models=list(models), window_seconds=self._settings.arrival_window_seconds
        )
        return (
            sorted(map(WorkerReport.model_validate_json, workers), key=lambda worker: worker.id),
            dict(zip(models, map(Load.model_validate_json, loads), strict=True)),
        )

    async def totals(self, model: str) -> dict[str, float]:
        stored = await self._database.command("HGETALL", Key.TOTALS(model))
        return {name: float(value) for name, value in stored.items()}
