"""The queue as the API sees it: add jobs, read them, unblock them, end them early, and remove them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from inkmill.infra.errors import Conflict, KeyRevoked, ServiceError, TooMany
from inkmill.infra.queue.job import Failure, Job, Order, Preview, Priority, Status
from inkmill.infra.queue.quota import Quota, storage_refusal
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.settings import Settings

log = logging.getLogger(__name__)

_LEAST_COST = 1e-6  # A job's place in line is a running total of cost, so no job may cost nothing.
_AT_ONCE = 8
CHUNKS_AT_ONCE = 8
_REAPED = {"lease": "Job taken from a worker that stopped answering", "deadline": "Job missed its deadline"}

Page = tuple[list[Job], int | None]


@dataclass(frozen=True)
class Admission:
    """The facts about a request that decide whether its job may enter the queue."""

    id: str
    owner: str
    model: str
    fingerprint: str  # a hash of the request, which tells a repeat from a conflict
    quota: Quota
    group: str | None = None


class JobQueue:
    """The jobs of every model and owner. It does not check who is asking."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings

    async def admit(self, admission: Admission) -> Job | None:
        """Check the owner's limits and count the request. Returns the job if it was submitted before."""
        return await self._apply("admit", admission)

    async def submit(
        self,
        admission: Admission,
        order: Order,
        *,
        cost: float,
        priority: Priority = Priority.NORMAL,
        deadline_seconds: float | None = None,
        native_only: bool = False,
        receiver: str | None = None,
        retry_of: str | None = None,
        input_bytes: int = 0,
    ) -> Job:
        """Add a job, or return the one that has its id. One whose order names parents is blocked.

        `receiver` stands for its webhook's host.
        """
        job = await self._apply(
            "submit",
            admission,
            **self._describe_work(order, cost, native_only),
            priority=priority,
            deadline_seconds=deadline_seconds,
            receiver=receiver,
            parents=order.parents or None,
            retry_of=retry_of,
            input_bytes=input_bytes,
            max_attempts=self._settings.max_attempts,
        )
        assert job
        return job

    async def get(self, job_id: str) -> Job | None:
        return (await self.get_many([job_id]))[0]

    async def get_many(self, ids: Sequence[str], *, replicated: bool = False) -> list[Job | None]:
        found = await self._database.script("get", replicated, ids=list(ids))
        jobs = [Job.model_validate_json(job) if job else None for job in found]
        last_end = max((job.finished for job in jobs if job and job.finished), default=None)
        if last_end and not replicated and not self._database.is_replicated(last_end):
            return await self.get_many(ids, replicated=True)  # A failover could still undo that end.
        return jobs

    async def page(self, scope: str, status: Status | None, before: int | None, limit: int) -> Page:
        """An owner's or a group's jobs, newest first, and the `before` of the next page if there is one."""
        index = Key.OWNED(scope, status.in_rq if status else "any")
        flat = await self._database.command(
            "ZREVRANGEBYSCORE", index, f"({before or '+inf'}", "-inf", "WITHSCORES", "LIMIT", 0, limit + 1
        )
        ids, serials = flat[::2], flat[1::2]
        jobs = [job for job in await self.get_many(ids[:limit]) if job and status in (None, job.status)]
        return jobs, int(serials[limit - 1]) if len(ids) > limit else None

    async def resend_webhook(self, job_id: str) -> Job | None:
        job = await self._database.script("resend_webhook", id=job_id)
        return Job.model_validate_json(job) if job else None

    async def cancel(self, job_id: str, *, erasing: bool = False) -> Job | None:
        """A job that has begun to replace its destinations goes on, unless it is to be erased."""
        job = await self._database.script("cancel", id=job_id, erasing=erasing)
        return Job.model_validate_json(job) if job else None

    async def erase(self, job_id: str) -> None:
        """Forget an ended job."""
        await self._database.script("erase", id=job_id)

    async def expired(self, part: Literal["records", "files"], age_seconds: float, limit: int) -> list[str]:
        """Jobs that ended more than `age_seconds` ago, owe no webhook, and still have that part."""
        return list(await self._database.script("expired", part=part, age_seconds=age_seconds, limit=limit))

    async def mark_files_expired(self, job_id: str) -> None:
        await self._database.script("expire_files", id=job_id)

    async def watch(self, job_id: str, seconds: float, *, previews: bool) -> None:
        await self._database.script("watch", id=job_id, seconds=seconds, previews=previews)

    async def listen(self, job_id: str) -> None:
        """Ask for a job's audio while it is made."""
        await self._database.script("listen", id=job_id)

    async def preview(self, job_id: str) -> Preview | None:
        stored = await self._database.command("GET", Key.PREVIEW(job_id))
        return Preview.model_validate_json(stored) if stored else None

    async def chunks(self, job: Job, start: int) -> list[bytes]:
        """Some of its claim's audio, from chunk `start` on. It goes when the claim does."""
        if not job.playing:
            return []
        last = start + CHUNKS_AT_ONCE - 1
        stored = await self._database.command(
            "LRANGE", Key.AUDIO(job.id, job.token), start, last, binary=True
        )
        return list(stored)

    async def reap(self) -> None:
        """Deal with lapsed leases and deadlines. Every process does so, each `Settings.beat_seconds`."""
        while reaped := await self._database.script("reap", lease_seconds=self._settings.lease_seconds):
            for job_id, reason in reaped:
                log.warning(_REAPED[reason], extra={"job": job_id})

    async def take_ended_parents(self) -> list[str]:
        """The ids of ended jobs that others wait for. An id comes again after a lease if any still wait."""
        lease_seconds = self._settings.lease_seconds
        return list(await self._database.script("take_parents", limit=_AT_ONCE, lease_seconds=lease_seconds))

    async def dependents(self, parent_id: str) -> list[Job]:
        """Some of the jobs that still wait for this ended one."""
        found = await self._database.script("dependents", id=parent_id, limit=_AT_ONCE)
        return [Job.model_validate_json(job) for job in found]

    async def supply(self, job: Job, parent_id: str, seeds: Mapping[int, int], size: int = 0) -> Job | None:
        """Note that the job has its copies of this parent's outputs. Returns it if it now lacks no file."""
        as_text = {position: str(seed) for position, seed in seeds.items()}  # Lua would round a large one.
        complete = await self._database.script(
            "supply", id=job.id, parent=parent_id, seeds=as_text, bytes=size
        )
        return Job.model_validate_json(complete) if complete else None

    async def unblock(self, job: Job, order: Order, cost: float, *, native_only: bool = False) -> None:
        await self._database.script("unblock", id=job.id, **self._describe_work(order, cost, native_only))

    async def fail_blocked(self, job: Job, failure: Failure, unless_copied: int | None = None) -> bool:
        """Returns whether it failed. It does not if it has the file at position `unless_copied`."""
        stored = failure.model_dump_json()
        return bool(
            await self._database.script("unblock", id=job.id, failure=stored, unless_copied=unless_copied)
        )

    def _describe_work(self, order: Order, cost: float, native_only: bool) -> dict[str, Any]:
        """The arguments with which a script puts a job in its queue."""
        return {
            "order": order.model_dump_json(exclude_defaults=True),
            "outputs": order.outputs,
            "cost": max(cost, _LEAST_COST),
            "native_only": native_only,
            "window_seconds": self._settings.arrival_window_seconds,
        }

    async def _apply(self, script: str, admission: Admission, **more: Any) -> Job | None:
        quota = admission.quota
        outcome, detail = await self._database.script(
            script,
            id=admission.id,
            owner=admission.owner,
            model=admission.model,
            group=admission.group,
            fingerprint=admission.fingerprint,
            max_queued=self._settings.max_queued,
            max_waiting=quota.max_waiting,
            per_minute=quota.per_minute,
            monthly_gpu_seconds=quota.monthly_gpu_seconds,
            **more,
        )
        if outcome == "admitted":
            return None
        if outcome in ("accepted", "repeated"):
            return Job.model_validate_json(detail)
        if outcome in ("files_full", "records_full"):
            raise storage_refusal(outcome, int(detail))
        raise self._refusal(outcome, detail, quota)

    def _refusal(self, outcome: str, wait_seconds: str, quota: Quota) -> ServiceError:
        code = "quota_exceeded"
        match outcome:
            case "conflict":
                message = "This Idempotency-Key was used with another body. Use a new key for a new request."
                return Conflict(message, param="Idempotency-Key")
            case "revoked":
                return KeyRevoked()
            case "group_closed":
                message = "This group is closed, so no more jobs may join it. Use another name."
                return Conflict(message, param="group", code="group_closed")
            case "month_spent":
                message = f"This key has used its {quota.monthly_gpu_seconds:,g} GPU-seconds for this month."
                refusal = TooMany(message, code=code, retry_seconds=_seconds_left_in_month())
                refusal.headers["x-should-retry"] = "false"
                return refusal
            case "month_booked":
                message = (
                    f"This key's open jobs may use all that is left of its {quota.monthly_gpu_seconds:,g} "
                    "GPU-seconds for this month. Let some end first."
                )
            case "quota_exceeded":
                message = f"This key may have {quota.max_waiting:,} jobs waiting. Let some start first."
            case "queue_full":
                message = (
                    f"The queue is full, with {self._settings.max_queued:,} jobs waiting. Try again later."
                )
                code = outcome
            case _:
                message = f"This key may submit {quota.per_minute:,} jobs a minute. Slow down."
                code = outcome
        return TooMany(message, code=code, retry_seconds=min(float(wait_seconds), 60))


def _seconds_left_in_month() -> float:
    now = datetime.now(UTC)
    in_next_month = now.replace(day=1) + timedelta(days=32)
    return (datetime(in_next_month.year, in_next_month.month, 1, tzinfo=UTC) - now).total_seconds()
