"""Erases a job, or all that a key owns."""

import asyncio
import logging
from dataclasses import dataclass
from itertools import islice

from inkmill.api.submit.dependents import Dependents
from inkmill.infra.accounts.uploads import Uploads
from inkmill.infra.queue.groups import Groups
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.store import Store, layout

log = logging.getLogger(__name__)

_ERASED_AT_ONCE = 16


@dataclass(frozen=True)
class Eraser:
    queue: JobQueue
    dependents: Dependents
    groups: Groups
    uploads: Uploads
    store: Store

    async def erase_job(self, job_id: str) -> None:
        """Stop a job and erase it. Its outputs' copies at a destination stay."""
        await self._erase(job_id)
        log.info("Job erased", extra={"job": job_id})

    async def erase_owner(self, owner: str) -> None:
        """Erase all of a revoked key's jobs, groups and files. Its usage stays. It is safe to repeat."""
        while jobs := (await self.queue.page(owner, None, None, _ERASED_AT_ONCE))[0]:
            await asyncio.gather(*(self._erase(job.id) for job in jobs))
        await self.groups.erase_all(owner)
        await self.uploads.erase_all(owner)
        notes = self.store.scan(f"{layout.OWNERS}{owner}/")
        while page := await asyncio.to_thread(list, islice(notes, _ERASED_AT_ONCE)):
            folders = [f"{layout.OUTPUTS}{note.key.rpartition('/')[2]}/" for note in page]
            await asyncio.gather(*(asyncio.to_thread(self._empty, folder) for folder in folders))
        for folder in (layout.OWNERS, layout.UPLOADS, layout.DESTINATIONS):
            await asyncio.to_thread(self._empty, f"{folder}{owner}/")
        log.info("Key erased", extra={"owner": owner})

    async def _erase(self, job_id: str) -> None:
        """The record goes last, so that after an outage the caller can try again."""
        await self.queue.cancel(job_id)
        await self.dependents.pass_on(job_id)
        for folder in (layout.INPUTS, layout.OUTPUTS):
            await asyncio.to_thread(self._empty, f"{folder}{job_id}/")
        await self.queue.erase(job_id)

    def _empty(self, folder: str) -> None:
        self.store.delete([found.key for found in self.store.scan(folder)])
