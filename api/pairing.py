"""Keeps watch over whether this API's Redis and store are still a pair, and can still be written to."""

import asyncio
import logging
import math
import time

from inkmill.infra.errors import Unavailable
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.infra.store import Store, StoreAway
from inkmill.infra.store.checks import check_writing
from inkmill.infra.store.installation import Installation, Mismatch, refusal_of_store

log = logging.getLogger(__name__)

CHECK_SECONDS = 2
_READY_SECONDS = 3
_LEAST_SECONDS_BETWEEN_WRITE_TESTS = 0.25


class Pairing:
    """While the two are no pair, the API takes no job, deletes nothing, and is not ready."""

    def __init__(self, database: Database, store: Store, queue: JobQueue, settings: Settings) -> None:
        self.installation = Installation(database, store, queue)
        self._database = database
        self._store = store
        self._adopt = settings.adopt_store
        self._silence_seconds = 3 * settings.beat_seconds
        self._joined = False
        self._mismatch: Mismatch | None = None
        self._store_test: asyncio.Task[None] | None = None
        self._store_tested_at = -math.inf

    async def start(self) -> None:
        """Pair the two, or raise Misconfigured. If the store is only away, a later `check` pairs them."""
        try:
            await self._join()
        except StoreAway as outage:
            if outage.lasting:
                raise refusal_of_store(outage) from None
        await self.note_use()

    async def check(self) -> None:
        """Raise Unavailable unless the two are a pair now. It restores a marker that was deleted."""
        try:
            await self._join()
        except Mismatch as mismatch:
            if self._mismatch is None:
                log.error(str(mismatch))
            self._mismatch = mismatch
        else:
            self._mismatch = None
        self.refuse_if_mismatched()

    def refuse_if_mismatched(self) -> None:
        if self._mismatch:
            message = "The queue's database and the image store do not match. The server's log says more."
            raise Unavailable(message, code="installation_mismatch", cause=str(self._mismatch))

    async def note_use(self) -> None:
        await self.installation.note_use(self._silence_seconds)

    async def gaps(self) -> list[tuple[float, float]]:
        return await self.installation.gaps(self._silence_seconds)

    async def check_ready(self) -> None:
        """Raise Unavailable unless Redis and the store both accept a write."""
        await self.note_use()
        # /readyz needs no key, so simultaneous requests share one test and cannot use up the threads.
        if self._store_test is None or self._store_test.done():
            self._store_test = asyncio.create_task(self._test_store())
            self._store_test.add_done_callback(lambda test: test.cancelled() or test.exception())
        try:
            await asyncio.wait_for(asyncio.shield(self._store_test), _READY_SECONDS)
        except TimeoutError:
            raise StoreAway(f"No answer in {_READY_SECONDS} s.", lasting=False) from None

    async def _test_store(self) -> None:
        await asyncio.sleep(
            max(0, self._store_tested_at + _LEAST_SECONDS_BETWEEN_WRITE_TESTS - time.monotonic())
        )
        self._store_tested_at = time.monotonic()
        await self.check()
        await asyncio.to_thread(check_writing, self._store)

    async def _join(self) -> None:
        if self._adopt and not self._joined:
            await self.installation.adopt()
        elif not await self.installation.join(may_found=not self._joined):
            raise Mismatch("Redis and the store have both been emptied. Restart the API to begin afresh.")
        self._joined = True
