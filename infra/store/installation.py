"""Proof that a Redis and a store belong together: both hold the same random id."""

import asyncio
import secrets
from itertools import islice

from inkmill.infra.errors import Misconfigured
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import EVERYONE, Key
from inkmill.infra.store import Store, StoreAway, layout

_SAMPLED_JOBS = 5
_REMEDY = (
    "Give every process the same --store and --redis-url. If one of the two was lost and has no backup, "
    "start one API once with --adopt-store."
)
_ADOPTED_BEFORE = (
    "The store at --store and this Redis do not match, and --adopt-store has been used before. Is the store "
    f"mounted? If one of the two was lost, put an empty file named `{layout.ADOPT_AGAIN}` at the top of the "
    "store, and start again."
)


class Mismatch(Misconfigured):
    """The store is not this Redis's. Nothing was changed in either."""


class Installation:
    """Pairs a Redis with a store, and checks that they still are a pair."""

    def __init__(self, database: Database, store: Store, queue: JobQueue) -> None:
        self._database = database
        self._store = store
        self._queue = queue

    async def verify(self) -> bool:
        """Whether the two are a pair; False if both are new. It changes nothing. Raises Mismatch."""
        await asyncio.to_thread(self._store.refresh)
        # A new pair is written to Redis first, so it is read from the store first.
        store_id = await self._store_id()
        redis_id = await self._database.shared("id")
        if store_id and store_id == redis_id:
            return True
        if store_id and redis_id:
            raise Mismatch(f"The store at --store belongs to another installation's Redis. {_REMEDY}")

        was_paired = await self._database.shared("paired")
        if was_paired and await self._holds_a_known_file():
            return True
        holds_files = await asyncio.to_thread(self._holds_any_file)
        if not store_id and await self._store_id():  # Another process has paired them meanwhile.
            return await self.verify()
        if was_paired:
            raise Mismatch(f"The store at --store is not the one that this Redis has been using. {_REMEDY}")
        if store_id or holds_files:
            raise Mismatch(f"The store at --store is in use, but this Redis knows nothing of it. {_REMEDY}")
        return False

    async def join(self, *, may_found: bool) -> bool:
        """Verify the pair, and restore its marker if that is missing. With `may_found`, pair two new ones."""
        if not await self.verify() and not may_found:
            return False
        store_id = await self._store_id()
        first_id = store_id or secrets.token_hex(8)
        await self._mark(await self._database.lasting("id", first_id), store_id)
        return True

    async def adopt(self) -> None:
        """Pair the two even if they do not match. That unpairs any former partner of either.

        Both remember it, so that a flag which is left on adopts neither an empty folder nor an empty Redis.
        """
        try:
            await self.join(may_found=True)
        except Mismatch:
            was_used = await self._database.shared("adopted") or await self._exists(layout.ADOPTED)
            if was_used and not await self._exists(layout.ADOPT_AGAIN):
                raise Mismatch(_ADOPTED_BEFORE) from None
            fresh_id = secrets.token_hex(8)
            await self._database.share("id", fresh_id)
            await self._database.share("used_at", "0")  # It has seen none of this store's past.
            await self._mark(fresh_id, None)
        await self._database.share("adopted", "yes")
        await asyncio.to_thread(self._store.put, layout.ADOPTED, b"", "application/octet-stream")
        await asyncio.to_thread(self._store.delete, [layout.ADOPT_AGAIN])

    async def gaps(self, silence_seconds: float) -> list[tuple[float, float]]:
        """The spans of time of which this Redis may know nothing, each from its start to its end."""
        flat = await self._database.script("note_use", silence_seconds=silence_seconds, list=True)
        return [(float(start), float(end)) for start, end in zip(flat[::2], flat[1::2], strict=True)]

    async def note_use(self, silence_seconds: float) -> None:
        """Tell Redis that it is in use. A longer silence than `silence_seconds` counts as a gap."""
        await self._database.script("note_use", silence_seconds=silence_seconds)

    async def _mark(self, installation_id: str, store_id: str | None) -> None:
        if store_id != installation_id:
            marker = layout.marker(installation_id)
            await asyncio.to_thread(self._store.put, layout.MARKER, marker, "application/json")
        self._store.bind(installation_id)
        await self._database.lasting("paired", "yes")

    async def _store_id(self) -> str | None:
        return layout.id_in_marker(await asyncio.to_thread(self._store.get, layout.MARKER))

    async def _exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._store.exists, key)

    async def _holds_a_known_file(self) -> bool:
        """A job's files have random names, so finding one proves as much as a marker does."""
        ids = await self._database.command("ZRANGE", Key.RETAINED("files"), -_SAMPLED_JOBS, -1)
        jobs = [job for job in await self._queue.get_many(ids) if job]
        jobs += (await self._queue.page(EVERYONE, None, None, _SAMPLED_JOBS))[0]
        for job in jobs:
            for key in [*job.order.files[:1], *(output.key for output in job.outputs[:1])]:
                if await self._exists(key):
                    return True
        return False

    def _holds_any_file(self) -> bool:
        for folder in (layout.INPUTS, layout.OUTPUTS):
            if any(layout.is_ours(file.key) for file in islice(self._store.scan(folder), 1000)):
                return True
        return False


def refusal_of_store(outage: StoreAway) -> Misconfigured:
    return Misconfigured(f"Cannot use the store at --store. {outage.cause}")
