"""Removes what has expired, and files that belong to nothing.

A job's inputs are copies, even those that came from another job, so nothing here can strand a waiting job.
Nothing is removed until Redis and the store have proved to be one installation.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import Literal

from inkmill.api.service import Service
from inkmill.infra.clock import time_bounds
from inkmill.infra.queue.job import Job
from inkmill.infra.store import StoreAway, Stored, layout
from inkmill.infra.store.owners import note_owner

log = logging.getLogger(__name__)

_AT_ONCE = 8
_PAGE = 200
_SWEPT = (
    layout.INPUTS,
    layout.OUTPUTS,
    layout.UPLOADS,
    layout.VOICES,
    layout.LORAS,
    layout.OWNERS,
    layout.ERASURES,
    layout.DELETIONS,
    layout.PROBES,
)
# An erasure is remembered for this long beyond a job's retention.
_OLDEST_BACKUP_SECONDS = 30 * 86_400
# An adapter can take hours on a slow line, and a bucket does not say whether it is still arriving.
_LONGEST_UPLOAD_SWEEPS = 24


class Retention:
    """`expire` follows Redis's records. `sweep` lists the store, and finds what has no record."""

    def __init__(self, service: Service) -> None:
        settings = service.settings
        self._service = service
        self._queue = service.queue
        self._store = service.store
        self._job_seconds = settings.job_retention_seconds
        images = settings.image_retention_seconds
        self._image_seconds = math.inf if images == "forever" else images
        self._sweep_seconds = settings.sweep_seconds
        self._swept_at = 0.0  # when the latest sweep began, by whichever clock was furthest behind
        self.period_seconds = min(10, self._job_seconds / 4, self._image_seconds / 4, self._sweep_seconds / 2)

    async def expire(self) -> None:
        service = self._service
        if not await service.database.take_chore("expire", self.period_seconds * 0.9):
            return
        await service.pairing.check()
        if self._image_seconds < self._job_seconds:
            await self._each_expired("files", self._image_seconds, self._remove_outputs)
        await self._each_expired("records", self._job_seconds, self._remove_job)
        await service.groups.expire(self._job_seconds)
        while uploads := await service.uploads.expired(self._job_seconds, _AT_ONCE):
            for owner, upload_id in uploads:
                upload = await service.uploads.get(owner, upload_id)
                await service.uploads.forget(owner, upload_id)
                await self._delete([upload.key] if upload else [])

    async def sweep(self) -> None:
        if not await self._service.database.take_chore("sweep", self._sweep_seconds):
            return
        seconds, microseconds = await self._service.database.command("TIME")
        self._swept_at = min(seconds + microseconds / 1e6, *time_bounds())
        removed = 0
        for folder in _SWEPT:
            found = self._store.scan(folder)
            while page := await asyncio.to_thread(list, islice(found, _PAGE)):
                old = [
                    file
                    for file in page
                    if layout.is_ours(file.key) and self._age(file) > self._sweep_seconds
                ]
                keys = [file.key for file in await self._unwanted(folder, old)]
                if keys:
                    await self._service.pairing.check()
                    await self._delete(keys)
                    removed += len(keys)
        if removed:
            log.info("Swept the store", extra={"files": removed})
        loras = self._service.kept_loras
        await self._service.pairing.check()
        await loras.settle_abandoned(self._sweep_seconds)
        await loras.abort_begun_before(self._swept_at - _LONGEST_UPLOAD_SWEEPS * self._sweep_seconds)

    async def _unwanted(self, folder: str, files: Sequence[Stored]) -> list[Stored]:
        if folder in (layout.PROBES, layout.LORAS):  # These are what a killed process left.
            return list(files)
        if folder == layout.OWNERS:
            return await self._idle_notes([file for file in files if self._age(file) > self._image_seconds])
        if folder in (layout.ERASURES, layout.DELETIONS):
            return [file for file in files if self._age(file) > self._job_seconds + _OLDEST_BACKUP_SECONDS]
        if folder in (layout.UPLOADS, layout.VOICES):
            find = self._service.uploads.get if folder == layout.UPLOADS else self._service.voices.find
            records = await asyncio.gather(*(find(*layout.upload_of(file.key)) for file in files))
            orphans = [
                file
                for file, record in zip(files, records, strict=True)
                if not record or record.key != file.key
            ]
            gaps = await self._service.pairing.gaps()
            return [file for file in orphans if not self._spared_by_gap(file, gaps, self._job_seconds)]

        jobs = await self._queue.get_many([layout.job_of(file.key) for file in files])
        gaps = await self._service.pairing.gaps()  # after the jobs, so that it covers a restore in between
        is_unwanted = self._is_unwanted_input if folder == layout.INPUTS else self._is_unwanted_output
        return [file for file, job in zip(files, jobs, strict=True) if is_unwanted(file, job, gaps)]

    async def _idle_notes(self, notes: Sequence[Stored]) -> list[Stored]:
        """The notes of ownership whose jobs have neither a record nor a file."""
        ids = [note.key.rpartition("/")[2] for note in notes]
        idle = []
        for note, job_id, job in zip(notes, ids, await self._queue.get_many(ids), strict=True):
            if job is None and not await asyncio.to_thread(self._has_files, job_id):
                idle.append(note)
        return idle

    def _has_files(self, job_id: str) -> bool:
        return any(any(self._store.scan(f"{folder}{job_id}/")) for folder in (layout.INPUTS, layout.OUTPUTS))

    def _is_unwanted_input(self, file: Stored, job: Job | None, gaps: Sequence[tuple[float, float]]) -> bool:
        if job and file.key in job.order.files:
            return False
        return not self._spared_by_gap(file, gaps, self._job_seconds)

    def _is_unwanted_output(self, file: Stored, job: Job | None, gaps: Sequence[tuple[float, float]]) -> bool:
        if job and any(output.key == file.key for output in job.outputs):
            return job.files_expired
        if self._spared_by_gap(file, gaps, self._image_seconds):
            return False
        if job is None or file.modified < job.created - self._sweep_seconds:  # or it had this id earlier
            return self._age(file) > self._image_seconds
        return not (job.token and job.token in file.key)  # Its worker may be waiting to tell Redis of it.

    def _spared_by_gap(self, file: Stored, gaps: Sequence[tuple[float, float]], kept_seconds: float) -> bool:
        """A file from a time that Redis did not see may belong to a job that it has forgotten.

        It is kept as long as it would be if that job had ended when the gap did.
        """
        return any(
            start - self._sweep_seconds <= file.modified <= end and self._swept_at - end <= kept_seconds
            for start, end in gaps
        )

    async def _each_expired(
        self,
        part: Literal["records", "files"],
        age_seconds: float,
        remove: Callable[[str, Job | None], Awaitable[None]],
    ) -> None:
        while ids := await self._queue.expired(part, age_seconds, _AT_ONCE):
            await asyncio.gather(*map(self._service.dependents.pass_on, ids))
            await asyncio.gather(*map(remove, ids, await self._queue.get_many(ids)))

    async def _remove_outputs(self, job_id: str, job: Job | None) -> None:
        if job:
            await self._delete([output.key for output in job.outputs])
        await self._queue.mark_files_expired(job_id)

    async def _remove_job(self, job_id: str, job: Job | None) -> None:
        if job and job.status.ended:
            keys = list(job.order.files)
            if self._image_seconds <= self._job_seconds:
                keys += [output.key for output in job.outputs]
                keys.append(layout.owner_note_key(job.owner, job.id))
            elif job.outputs:  # A job from format 1 has no note yet.
                await asyncio.to_thread(note_owner, self._store, job.owner, job.id)
            await self._delete(keys)
        await self._queue.erase(job_id)

    async def _delete(self, keys: Sequence[str]) -> None:
        """A file that cannot be deleted holds up nothing else: each sweep tries it again."""
        try:
            await asyncio.to_thread(self._store.delete, keys)
        except StoreAway as refusal:
            await self._service.pairing.check()  # This raises if the whole store is away.
            log.warning("A file could not be deleted", extra={"cause": refusal.cause})

    def _age(self, file: Stored) -> float:
        return self._swept_at - file.modified
