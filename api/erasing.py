"""Erases a job, a group, a kept file, or all that a key owns."""

import asyncio
import logging
import secrets
from dataclasses import dataclass
from itertools import islice

from inkmill.api.submit.dependents import Dependents
from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.accounts.journal import Journal, digest_of
from inkmill.infra.accounts.loras import KeptLora, KeptLoras
from inkmill.infra.accounts.uploads import Upload, Uploads
from inkmill.infra.accounts.voices import Voice, Voices
from inkmill.infra.queue.groups import Group, Groups
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.store import Store, layout
from inkmill.infra.store.destinations import Destinations

log = logging.getLogger(__name__)

_ERASED_AT_ONCE = 16


@dataclass(frozen=True)
class Eraser:
    queue: JobQueue
    dependents: Dependents
    groups: Groups
    uploads: Uploads
    voices: Voices
    loras: KeptLoras
    destinations: Destinations
    store: Store
    journal: Journal
    database: Database

    async def erase_job(self, job_id: str, *, destinations: bool = False) -> None:
        """Stop a job and erase it. With `destinations`, those that still hold its files go too."""
        if job := await self.queue.get(job_id):
            await self.journal.note_erased_job(job)
        await self._erase(job_id, destinations)
        await self._ask_for_scrub("erased_job")
        log.info("Job erased", extra={"job": job_id})

    async def erase_group(self, group: Group, *, destinations: bool = False) -> None:
        """The group's record goes last, so that after an outage the caller can try again."""
        await self.groups.close(group, None, None)
        await self.groups.cancel(group)
        cursor = None
        while True:
            jobs, cursor = await self.queue.page(group.scope, None, cursor, _ERASED_AT_ONCE)
            await asyncio.gather(*(self.erase_job(job.id, destinations=destinations) for job in jobs))
            if cursor is None:
                break
        await self.journal.note_deleted(group.owner, group)
        await self.groups.erase(group)
        await self._ask_for_scrub("erased_job")

    async def erase_voice(self, owner: str, voice: Voice) -> None:
        await self.journal.note_deleted(owner, voice)
        await self.voices.erase(owner, voice)
        await self._ask_for_scrub("erased_job")

    async def erase_upload(self, owner: str, upload: Upload) -> None:
        await self.journal.note_deleted(owner, upload)
        await self.uploads.erase(owner, upload)
        await self._ask_for_scrub("erased_job")

    async def erase_lora(self, owner: str, name: str, whole: KeptLora | None) -> None:
        """`whole` is the adapter of that name, if its upload ever ended."""
        if whole:
            await self.journal.note_deleted(owner, whole)
        await self.loras.erase(owner, name)

    async def delete_again(self, owner: str, digests: set[str]) -> None:
        """Erase what the journal has as deleted, and a restored Redis has again."""
        for upload in await self.uploads.all(owner):
            if digest_of(upload) in digests:
                await self.erase_upload(owner, upload)
        for voice in await self.voices.all(owner):
            if digest_of(voice) in digests:
                await self.erase_voice(owner, voice)
        for group in await self.groups.all(owner):
            if digest_of(group) in digests:
                await self.erase_group(group)

    async def erase_owner(self, owner: str) -> None:
        """Erase all of a revoked key's jobs, groups and files. Its usage stays. It is safe to repeat."""
        while jobs := (await self.queue.page(owner, None, None, _ERASED_AT_ONCE))[0]:
            await asyncio.gather(*(self._erase(job.id) for job in jobs))
        await self.groups.erase_all(owner)
        await self.uploads.erase_all(owner)
        await self.voices.erase_all(owner)
        await self.loras.erase_all(owner)
        notes = self.store.scan(f"{layout.OWNERS}{owner}/")
        while page := await asyncio.to_thread(list, islice(notes, _ERASED_AT_ONCE)):
            ids = [note.key.rpartition("/")[2] for note in page]
            await asyncio.gather(*(asyncio.to_thread(self._empty_job, job_id) for job_id in ids))
        for folder in (layout.OWNERS, layout.UPLOADS, layout.VOICES, layout.DESTINATIONS, layout.HOLDERS):
            await asyncio.to_thread(self._empty, f"{folder}{owner}/")
        await self._ask_for_scrub("erased_key")
        keyring = Keyring(self.database)
        if key := await keyring.get(owner):
            await keyring.change(key, erased=True)
        log.info("Key erased", extra={"owner": owner})

    async def has_files(self, owner: str) -> bool:
        """Whether the store holds anything of an owner, which Redis need not know."""
        folders = (layout.OWNERS, layout.UPLOADS, layout.VOICES, layout.LORAS, layout.DESTINATIONS)
        files = (file for folder in folders for file in self.store.scan(f"{folder}{owner}/"))
        return await asyncio.to_thread(any, files)

    async def _erase(self, job_id: str, destinations: bool = False) -> None:
        """The record goes last, so that after an outage the caller can try again."""
        job = await self.queue.cancel(job_id, erasing=True)
        await self.dependents.pass_on(job_id)
        await asyncio.to_thread(self._empty_job, job_id)
        if job:
            await asyncio.to_thread(self.store.delete, [layout.owner_note_key(job.owner, job_id)])
        if job and destinations:
            await self.destinations.erase(job)
        await self.queue.erase(job_id)

    async def _ask_for_scrub(self, mark: str) -> None:
        """`chores/scrubbing.py` then takes what was erased out of Redis's file."""
        await self.database.share(mark, secrets.token_hex(8))

    def _empty_job(self, job_id: str) -> None:
        for folder in (layout.INPUTS, layout.OUTPUTS):
            self._empty(f"{folder}{job_id}/")

    def _empty(self, folder: str) -> None:
        self.store.delete([found.key for found in self.store.scan(folder)])
