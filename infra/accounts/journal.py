"""What must outlive a restore of Redis: revoking, rotating and erasing. Each leaves a file in the store."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator
from itertools import islice

from inkmill.infra.accounts.api_keys import ApiKey, Keyring
from inkmill.infra.accounts.loras import KeptLora
from inkmill.infra.accounts.uploads import Upload
from inkmill.infra.accounts.voices import Voice
from inkmill.infra.queue.groups import Group
from inkmill.infra.queue.job import Job
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import EVERYONE, Key
from inkmill.infra.store import Store, layout

_PAGE = 500
Owned = Upload | Voice | KeptLora | Group


class Journal:
    """No file is ever changed, so two processes cannot undo each other's."""

    def __init__(self, database: Database, store: Store, queue: JobQueue) -> None:
        self._database = database
        self._store = store
        self._queue = queue
        self._keyring = Keyring(database)

    async def note_keys(self) -> None:
        """Note each key that was revoked or rotated, also by a command that had only Redis."""
        for key_id in await self._database.command("SMEMBERS", Key.UNJOURNALED()):
            record = await self._database.command("HGET", Key.API_KEYS(), key_id)
            key = ApiKey.model_validate_json(record)
            if key.revoked:
                await self._note(f"{layout.KEY_EVENTS}{key.id}/revoked")
            elif key.rotations:
                await self._note(f"{layout.KEY_EVENTS}{key.id}/{key.rotations}", key.digest)
            await self._database.script("key_journaled", id=key_id, record=record)

    async def note_erased_key(self, key_id: str) -> None:
        await self._note(f"{layout.KEY_EVENTS}{key_id}/erased")

    async def note_erased_job(self, job: Job) -> None:
        await self._note(_erasure_of(job))

    async def note_deleted(self, owner: str, owned: Owned) -> None:
        await self._note(_deletion_of(owner, owned))

    async def note_kept(self, owner: str, voice: Voice) -> None:
        """A voice that is sent again keeps its record, so a deletion that failed halfway must not go on."""
        await asyncio.to_thread(self._store.delete, [_deletion_of(owner, voice)])

    async def deletions(self) -> dict[str, set[str]]:
        """For each owner, the `digest_of` all that it has deleted."""
        return await self._by_owner(layout.DELETIONS)

    async def replay_keys(self) -> list[str]:
        """Revoke and rotate again what Redis has forgotten. Returns the keys that must be erased again."""
        events = await self._by_owner(layout.KEY_EVENTS)
        unerased = []
        for key in await asyncio.gather(*map(self._keyring.get, events)):
            if key:
                await self._replay_key(key, events[key.id])
                if "erased" in events[key.id] and not key.erased:
                    unerased.append(key.id)
        return unerased

    async def revived_jobs(self) -> AsyncIterator[Job]:
        """The jobs that were erased, and that Redis has again. None is older than its oldest job."""
        oldest = await self._database.command("ZRANGE", Key.OWNED(EVERYONE, "any"), 0, 0, "WITHSCORES")
        if not oldest:
            return
        found = self._store.scan(layout.ERASURES, after=_erasures_from(int(oldest[1])))
        while page := await asyncio.to_thread(list, islice(found, _PAGE)):
            erasures = {file.key for file in page if layout.is_ours(file.key)}
            serials = [erasure.removeprefix(layout.ERASURES).partition("-")[0] for erasure in erasures]
            ids = await self._database.script("with_serials", serials=serials)
            for job in await self._queue.get_many(ids) if ids else ():
                if job and _erasure_of(job) in erasures:
                    yield job

    async def _replay_key(self, key: ApiKey, events: set[str]) -> None:
        rotations = max((int(event) for event in events if event.isdecimal()), default=0)
        if rotations > key.rotations:
            digest = await asyncio.to_thread(self._store.get, f"{layout.KEY_EVENTS}{key.id}/{rotations}")
            await self._keyring.change(key, digest=(digest or b"").decode(), rotations=rotations)
        if events & {"revoked", "erased"} and not key.revoked:
            await self._keyring.revoke(key)

    async def _by_owner(self, folder: str) -> dict[str, set[str]]:
        """The names of the files that each owner has in a folder of the journal."""
        names = defaultdict(set)
        for file in await asyncio.to_thread(list, self._store.scan(folder)):
            owner, _, name = file.key.removeprefix(folder).partition("/")
            names[owner].add(name)
        return names

    async def _note(self, key: str, text: str = "") -> None:
        await asyncio.to_thread(self._store.put, key, text.encode(), "application/octet-stream")


def digest_of(owned: Owned) -> str:
    """It holds none of the owner's words, and differs for whatever later takes the same name."""
    identity = f"{owned.name}\n{owned.created}" if isinstance(owned, Group) else owned.key
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def _deletion_of(owner: str, owned: Owned) -> str:
    return f"{layout.DELETIONS}{owner}/{digest_of(owned)}"


def _erasure_of(job: Job) -> str:
    """It has the serial number, because a later job with the same idempotency key has the same id."""
    return f"{_erasures_from(job.serial)}-{hashlib.sha256(job.id.encode()).hexdigest()[:16]}"


def _erasures_from(serial: int) -> str:
    """The number is padded, so that the store lists erasures in the order of their jobs."""
    return f"{layout.ERASURES}{serial:016}"
