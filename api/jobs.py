"""Reads, waits for and cancels jobs, for a caller who may see them."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from inkmill.api.http.auth import Caller
from inkmill.infra.errors import Conflict, NotFound, Unavailable
from inkmill.infra.outages import wait_for
from inkmill.infra.queue.job import ID_PATTERN, Job, Preview
from inkmill.infra.queue.jobs import CHUNKS_AT_ONCE, JobQueue
from inkmill.pipeline.validation import shown

log = logging.getLogger(__name__)

_WATCH_SECONDS = 4
_REREAD_SECONDS = 20  # changes are announced, so this is only a safety net


class Jobs:
    def __init__(self, queue: JobQueue) -> None:
        self.changes = Changes()
        self._queue = queue

    async def get(self, caller: Caller, job_id: str) -> Job:
        job = await self._queue.get(job_id) if ID_PATTERN.fullmatch(job_id) else None
        if job is None or not caller.may_see(job):
            raise NotFound(f"There is no job {shown(job_id)}. It may have expired.", code="job_not_found")
        return job

    async def wait(self, caller: Caller, job_id: str, seconds: float | None) -> Job:
        """The job once it has ended, or as it stands when the time is up or this process is stopping."""
        end = time.monotonic() + (math.inf if seconds is None else seconds)
        with self.changes.of(job_id) as changed:
            while True:
                changed.clear()
                seconds_left = 0 if self.changes.closed else end - time.monotonic()
                try:
                    job = await self.get(caller, job_id)
                    if job.status.ended or seconds_left <= 0:
                        return job
                    await wait_for(changed, min(seconds_left, _REREAD_SECONDS))
                except Unavailable:
                    if seconds_left <= 0:
                        raise
                    await wait_for(changed, min(seconds_left, 1))

    async def follow(
        self, caller: Caller, job_id: str, *, previews: bool = False
    ) -> AsyncIterator[tuple[Job, Preview | None]]:
        """Yield the job and any new preview at each change and each second, until the job or the API ends.

        Its worker is asked to report its progress often, and each report is a change.
        """
        watched_at, last_preview = -math.inf, None
        with self.changes.of(job_id) as changed:
            job = await self.get(caller, job_id)
            while not job.status.ended and not self.changes.closed:
                preview = None
                with suppress(Unavailable):
                    if time.monotonic() - watched_at > _WATCH_SECONDS / 2:
                        await self._queue.watch(job_id, _WATCH_SECONDS, previews=previews)
                        watched_at = time.monotonic()
                    preview = await self._queue.preview(job_id) if previews and job.token else None
                yield job, None if preview == last_preview else preview
                last_preview = preview or last_preview
                await wait_for(changed, 1)
                changed.clear()
                with suppress(Unavailable):
                    job = await self.get(caller, job_id)
            yield job, None

    async def listen(self, caller: Caller, job_id: str) -> AsyncIterator[tuple[Job, bytes]]:
        """Like `follow`, with the next bytes of the audio of the job's claim. There are often none."""
        count = 0
        with self.changes.of(job_id) as changed:
            job = await self.get(caller, job_id)
            if job.playing:
                changed.set()
            yield job, b""
            while not job.status.ended and not self.changes.closed:
                await wait_for(changed, 1)
                changed.clear()
                chunks: list[bytes] = []
                with suppress(Unavailable):
                    chunks = await self._queue.chunks(job, count)
                    if not chunks:  # They go when their claim does, so only now can the job have news.
                        token, job = job.token, await self.get(caller, job_id)
                        if job.token != token:
                            count = 0
                        chunks = await self._queue.chunks(job, count)
                if len(chunks) == CHUNKS_AT_ONCE:
                    changed.set()
                count += len(chunks)
                yield job, b"".join(chunks)

    async def cancel(self, caller: Caller, job_id: str) -> Job:
        """A job that has ended stays as it is."""
        job = await self.get(caller, job_id)
        if not job.status.ended and (job := await self._queue.cancel(job_id) or job):
            log.info("Job canceled", extra={"job": job_id})
        return job

    async def resend_webhook(self, caller: Caller, job_id: str) -> Job:
        job = await self.get(caller, job_id)
        if not job.order.webhook:
            raise Conflict("This job was submitted without a webhook.", code="no_webhook")
        if not job.status.ended:
            message = f"This job's status is {job.status}. Its webhook is sent when it ends."
            raise Conflict(message, code="job_not_ended")
        return await self._queue.resend_webhook(job_id) or job


class Changes:
    """Tells waiting requests that their job changed, over one Redis connection for the whole process."""

    def __init__(self) -> None:
        self._waiters: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self.closed = False

    @contextmanager
    def of(self, job_id: str) -> Iterator[asyncio.Event]:
        """An event that is set at each change. Clear it, then read the job, then wait."""
        changed = asyncio.Event()
        self._waiters[job_id].add(changed)
        try:
            yield changed
        finally:
            self._waiters[job_id].remove(changed)
            if not self._waiters[job_id]:
                del self._waiters[job_id]

    def announce(self, job_ids: str | None) -> None:
        """Spaces part the ids. With None, any job may have changed."""
        for job_id in self._waiters if job_ids is None else job_ids.split():
            for changed in self._waiters.get(job_id, ()):
                changed.set()

    def close(self) -> None:
        """The process is stopping, so every wait should end with what it has."""
        self.closed = True
        self.announce(None)
