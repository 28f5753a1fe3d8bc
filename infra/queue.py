"""The queue as the API sees it: add jobs, read them, end them early, and remove them."""

import base64
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from inkmill.infra.api_keys import Quota
from inkmill.infra.database import Database
from inkmill.infra.errors import Conflict, TooMany
from inkmill.infra.job import Job, Order, Preview, Priority, Status
from inkmill.infra.keyspace import Key
from inkmill.infra.settings import Settings

log = logging.getLogger(__name__)

_LEAST_COST = 1e-6  # a job's place in line is a running total of cost, which must grow
_REAPED = {"lease": "Job taken from a worker that stopped answering", "deadline": "Job missed its deadline"}


@dataclass(frozen=True)
class Application:
    """What decides whether a job may enter."""

    id: str
    owner: str
    model: str
    fingerprint: str  # of the request, to tell a repeat from a conflict
    quota: Quota


class JobQueue:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings

    async def admit(self, application: Application) -> Job | None:
        """Spend one request of the owner's rate, or raise. Returns the job if it was submitted before."""
        return await self._apply("admit", application)

    async def submit(
        self,
        application: Application,
        order: Order,
        *,
        cost: float,
        priority: Priority = Priority.NORMAL,
        deadline_seconds: float | None = None,
        lane: str | None = None,
    ) -> Job:
        """Enqueue a job, or return the one that has its id. `lane` groups the webhooks of one receiver."""
        job = await self._apply(
            "submit",
            application,
            data=f'["inkmill.job",null,[],{order.model_dump_json()}]',
            outputs=order.outputs,
            cost=max(cost, _LEAST_COST),
            priority=priority,
            deadline_seconds=deadline_seconds,
            lane=lane,
            max_attempts=self._settings.max_attempts,
            window_seconds=self._settings.arrival_window_seconds,
        )
        assert job
        return job

    async def get(self, job_id: str) -> Job | None:
        return (await self.get_many([job_id]))[0]

    async def get_many(self, ids: Sequence[str]) -> list[Job | None]:
        found = await self._database.script("get", ids=list(ids))
        return [Job.model_validate_json(job) if job else None for job in found]

    async def page(
        self, owner: str, status: Status | None, before: int | None, limit: int
    ) -> tuple[list[Job], int | None]:
        """An owner's jobs, newest first, and the `before` of the next page if there is one."""
        index, start = Key.OWNED(owner, status.in_rq if status else "any"), f"({before or '+inf'}"
        flat = await self._database.command(
            "ZREVRANGEBYSCORE", index, start, "-inf", "WITHSCORES", "LIMIT", 0, limit + 1
        )
        ids, serials = flat[::2], flat[1::2]
        jobs = [job for job in await self.get_many(ids[:limit]) if job and status in (None, job.status)]
        return jobs, int(serials[limit - 1]) if len(ids) > limit else None

    async def cancel(self, job_id: str) -> Job | None:
        job = await self._database.script("cancel", id=job_id)
        return Job.model_validate_json(job) if job else None

    async def erase(self, job_id: str) -> None:
        """Forget an ended job."""
        await self._database.script("erase", id=job_id)

    async def expired(self, part: Literal["records", "files"], age_seconds: float, limit: int) -> list[str]:
        """Jobs that ended over `age_seconds` ago, owe no webhook, and still have that part."""
        return list(await self._database.script("expired", part=part, age_seconds=age_seconds, limit=limit))

    async def mark_files_expired(self, job_id: str) -> None:
        await self._database.script("expire_files", id=job_id)

    async def watch(self, job_id: str, seconds: float, *, previews: bool) -> None:
        await self._database.script("watch", id=job_id, seconds=seconds, previews=previews)

    async def preview(self, job_id: str) -> Preview | None:
        stored = await self._database.command("GET", Key.PREVIEW(job_id))
        return Preview.model_validate_json(stored) if stored else None

    async def chunks(self, job: Job, start: int) -> list[bytes]:
        """The audio that the job's claim has made, from chunk `start` on. It goes when the claim does."""
        stored = await self._database.command("LRANGE", Key.AUDIO(job.id, job.token), start, -1)
        return [base64.b64decode(chunk) for chunk in stored]

    async def reap(self) -> None:
        """Deal with lapsed leases and deadlines. Every process does so, each `Settings.beat_seconds`."""
        while reaped := await self._database.script("reap", lease_seconds=self._settings.lease_seconds):
            for job_id, reason in reaped:
                log.warning(_REAPED[reason], extra={"job": job_id})

    async def _apply(self, script: str, application: Application, **more: object) -> Job | None:
        quota, max_queued = application.quota, self._settings.max_queued
        outcome, detail = await self._database.script(
            script,
            id=application.id,
            owner=application.owner,
            model=application.model,
            fingerprint=application.fingerprint,
            max_queued=max_queued,
            max_waiting=quota.max_waiting,
            per_minute=quota.per_minute,
            **more,
        )
        match outcome:
            case "admitted":
                return None
            case "accepted" | "repeated":
                return Job.model_validate_json(detail)
            case "conflict":
                message = "This Idempotency-Key was used with another body. Use a new key for a new request."
                raise Conflict(message, param="Idempotency-Key")
            case "queue_full":
                message = f"The queue is full, with {max_queued:,} jobs waiting. Try again later."
            case "quota_exceeded":
                message = f"This key may have {quota.max_waiting:,} jobs waiting. Let some start first."
            case _:
                message = f"This key may submit {quota.per_minute:,} jobs a minute. Slow down."
        raise TooMany(message, code=outcome, retry_seconds=min(float(detail), 60))
