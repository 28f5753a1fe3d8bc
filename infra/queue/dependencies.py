"""Jobs that wait for other jobs' outputs. Such a job is blocked, and the others are its parents."""

from collections.abc import Collection, Mapping

from inkmill.infra.queue.job import Failure, Job, Order
from inkmill.infra.queue.jobs import describe_work
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings

_AT_ONCE = 8


class Dependencies:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings

    async def take_ended_parents(self) -> list[str]:
        """The ids of ended jobs that others wait for. An id comes again after a lease if any still wait."""
        lease_seconds = self._settings.lease_seconds
        return list(await self._database.script("take_parents", limit=_AT_ONCE, lease_seconds=lease_seconds))

    async def dependents(self, parent_id: str) -> list[Job]:
        """Some of the jobs that still wait for this ended one."""
        found = await self._database.script("dependents", id=parent_id, limit=_AT_ONCE)
        return [Job.model_validate_json(job) for job in found]

    async def supply(self, job: Job, parent_id: str, seeds: Mapping[int, int]) -> Job | None:
        """Note that the job has its copies of this parent's outputs. Returns it if it now lacks no file."""
        as_text = {position: str(seed) for position, seed in seeds.items()}  # Lua would round a large one.
        complete = await self._database.script("supply", id=job.id, parent=parent_id, seeds=as_text)
        return Job.model_validate_json(complete) if complete else None

    async def unblock(self, job: Job, order: Order, cost: float, needs: Collection[str]) -> None:
        await self._database.script("unblock", id=job.id, **describe_work(order, cost, needs, self._settings))

    async def fail(self, job: Job, failure: Failure) -> None:
        await self._database.script("unblock", id=job.id, failure=failure.model_dump_json())
