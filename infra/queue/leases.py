"""The queue as a worker sees it. Whatever it writes to a job is fenced by the token of its claim."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from inkmill.infra.queue.job import Failure, Job, Output, Preview, Priority, Run
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key


@dataclass(frozen=True)
class Progress:
    id: str
    token: str
    begun: bool  # It has reached the device, so a crash costs it an attempt.
    step: int
    cost_left: float
    cost_ahead: float  # what its worker will spend on other jobs before it ends
    gpu_seconds: float = 0  # the time that this claim has had so far


@dataclass(frozen=True)
class GuestRoom:
    """A busy worker's room for a job that would share the device with those that it holds."""

    priorities: Sequence[Priority]
    cost_below: float
    other_than: Sequence[str]  # the owners whose jobs it holds


class Chunk(NamedTuple):
    """The next bytes of a job's audio."""

    job: Job
    content_type: str
    number: int  # how many its claim has played before
    data: bytes


class Standing(StrEnum):
    HELD = "held"
    WATCHED = "watched"  # Someone follows its steps.
    PREVIEWED = "previewed"  # Someone follows its steps, and wants previews.
    LOST = "lost"  # It has ended, or another worker has it.


class Leases:
    """One worker's claims. Each method that ends a claim returns whether the claim still stood."""

    def __init__(
        self,
        database: Database,
        worker: str,
        model: str,
        lease_seconds: float,
        *,
        native: bool = True,
        moderates_all: bool = False,
    ) -> None:
        self._moderates_all = moderates_all
        self._database = database
        self.worker = worker
        self._model = model
        self._lease_seconds = lease_seconds
        self._native = native
        self._unanswered_tokens: list[str] = []

    @property
    def claim_in_doubt(self) -> bool:
        """A claim got no reply, so it may have taken a job. The next one finds out."""
        return bool(self._unanswered_tokens)

    async def claim(
        self,
        priorities: Sequence[Priority],
        *,
        empty: bool,
        guest: GuestRoom | None = None,
        crowded: bool = False,
    ) -> Job | None:
        """Take the next job. One that must run alone goes only to a worker that is `empty`.

        A `crowded` worker runs so many at once that one crash casts no suspicion on any of them.
        """
        token = self._unanswered_tokens.pop() if self._unanswered_tokens else secrets.token_hex(6)
        try:
            job = await self._database.script(
                "claim",
                worker=self.worker,
                model=self._model,
                native=self._native,
                priorities=list(priorities),
                guest=asdict(guest) if guest else None,
                empty=empty,
                crowded=crowded,
                token=token,
                lease_seconds=self._lease_seconds,
            )
        except BaseException:
            self._unanswered_tokens.append(token)
            raise
        return Job.model_validate_json(job) if job else None

    async def renew(self, jobs: Sequence[Progress], other_cost: float = 0) -> list[Standing]:
        """`other_cost` is what is left of the worker's other jobs."""
        standings = await self._database.script(
            "renew",
            jobs=[vars(job) for job in jobs],
            other_cost=other_cost,
            lease_seconds=self._lease_seconds,
        )
        return [Standing(standing) for standing in standings]

    def is_moderated(self, job: Job) -> bool:
        """Nothing of such a job is shown until it has passed, so it has no previews and no live audio."""
        return job.moderated or job.order.moderated or self._moderates_all

    async def show(self, job: Job, preview: Preview) -> None:
        if not self.is_moderated(job):
            await self._fenced("show", job, preview=preview.model_dump_json())

    async def write(self, job: Job, text: str) -> None:
        await self._fenced("write", job, text=text)

    async def has_listener(self, job: Job) -> bool:
        if self.is_moderated(job):
            return False
        return job.order.listened or bool(
            await self._database.command("HEXISTS", Key.JOB(job.id), "listened")
        )

    async def play(self, chunks: Sequence[Chunk]) -> None:
        chunks = [chunk for chunk in chunks if not self.is_moderated(chunk.job)]
        places = [
            {"id": job.id, "token": job.token, "content_type": content_type, "number": number}
            for job, content_type, number, _ in chunks
        ]
        if chunks:
            await self._database.script("play", chunks=places, blobs=[chunk.data for chunk in chunks])

    async def keep(
        self, job: Job, output: Output, run: Run, gpu_seconds: float = 0, share: float = 1
    ) -> bool:
        """`share` of the claim's time went into its kept outputs, and is billed even if it is lost."""
        return await self._fenced(
            "keep",
            job,
            index=output.index,
            output=output.model_dump_json(),
            run=run.model_dump_json(),
            gpu_seconds=gpu_seconds,
            earned_seconds=gpu_seconds * share,
        )

    async def succeed(self, job: Job, run: Run | None, *, gpu_seconds: float, cost: float) -> bool:
        """`cost` is the work that this attempt did in `gpu_seconds`, from which estimates learn."""
        stored = run.model_dump_json() if run else None
        return await self._end_claim(job, "finished", gpu_seconds, run=stored, cost=cost)

    async def fail(self, job: Job, failure: Failure, *, gpu_seconds: float = 0) -> bool:
        return await self._end_claim(job, "failed", gpu_seconds, failure=failure.model_dump_json())

    async def release(self, job: Job, *, gpu_seconds: float = 0) -> bool:
        """Put it back at the front, with no attempt charged."""
        return await self._end_claim(job, "released", gpu_seconds)

    async def crash(
        self, job: Job, *, begun: bool, gpu_seconds: float = 0, failure: Failure | None = None
    ) -> bool:
        """Treat the job as if this worker had died. If that was its last attempt, it ends in `failure`."""
        stored = failure.model_dump_json() if failure else None
        return await self._end_claim(job, "crashed", gpu_seconds, begun=begun, failure=stored)

    async def _end_claim(self, job: Job, outcome: str, gpu_seconds: float, **more: object) -> bool:
        return await self._fenced("end_claim", job, outcome=outcome, gpu_seconds=gpu_seconds, **more)

    async def _fenced(self, script: str, job: Job, **arguments: Any) -> bool:
        return bool(await self._database.script(script, id=job.id, token=job.token, **arguments))
