"""Counts a key's files towards its `max_stored_bytes`. The queue's scripts count a job's inputs."""

import asyncio

from inkmill.infra.errors import KeyRevoked, ServiceError, TooMany
from inkmill.infra.queue.quota import storage_refusal
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.store import Store


class Storage:
    """A name, such as `lora:NAME`, stands for one of an owner's files. Each call is safe to repeat."""

    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store

    async def reserve(self, owner: str, name: str, size: int) -> None:
        """Call it before writing the file. It replaces what the name counted, or raises a ServiceError."""
        await asyncio.to_thread(self._store.check_room, size)
        outcome, limit = await self._database.script("reserve_storage", owner=owner, name=name, bytes=size)
        if outcome != "reserved":
            raise file_refusal(outcome, limit)

    async def release(self, owner: str, name: str) -> None:
        """Call it once the file is deleted, or could not be written."""
        await self._database.script("release_storage", owner=owner, name=name)

    async def overdue(self, age_seconds: float) -> list[tuple[str, str]]:
        """The owner and name of some old reservations that were neither released nor recounted."""
        found = await self._database.script("expired", part="reservations", age_seconds=age_seconds, limit=99)
        return [tuple(each.split("/")) for each in found]

    async def names(self, owner: str) -> list[str]:
        return list(await self._database.command("HKEYS", Key.STORED(owner)))

    async def recount(self, owner: str, name: str, size: int) -> None:
        """Count a file that is already stored, whatever the limit. Raises KeyRevoked."""
        if await self._database.script("recount_storage", owner=owner, name=name, bytes=size) == "revoked":
            raise KeyRevoked


def file_refusal(outcome: str, detail: str, per_minute: int | None = None) -> ServiceError:
    """The error for a script's refusal to keep a file. `detail` is the seconds to wait, or the limit."""
    if outcome == "revoked":
        return KeyRevoked()
    if outcome == "rate_limited":
        message = f"This key may upload {per_minute:,} files a minute. Slow down."
        return TooMany(message, retry_seconds=float(detail))
    return storage_refusal(outcome, int(detail))
