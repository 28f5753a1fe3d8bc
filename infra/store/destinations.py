"""Puts outputs under their owners' own names, where no worker that has stalled can overwrite them.

A worker stages a copy under a name of its own, has Redis note that name if its claim still stands, and then
moves the copy into place. Before the move it deletes every copy that was noted earlier for the same
destination. So a worker that wakes up late has nothing left to move.
"""

import asyncio
import hashlib
import secrets

from inkmill.infra.queue.job import Job, Output
from inkmill.infra.redis.database import Database
from inkmill.infra.store import Store, StoreAway, layout


class Destinations:
    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store

    async def place(self, job: Job, output: Output) -> bool:
        """Copy a kept output to its destination. Returns False if the claim no longer stands."""
        assert job.order.destination
        target = layout.destination_key(job.owner, job.order.destination, output.index)
        destination = hashlib.sha256(target.encode()).hexdigest()[:32]
        data = await asyncio.to_thread(self._store.get, output.key)
        if data is None:
            raise StoreAway(f"{output.key} is missing.", lasting=False)

        staged = layout.output_key(job.id, job.token, output.index, f"{secrets.token_hex(4)}.staged")
        await asyncio.to_thread(self._store.put, staged, data, output.content_type)
        noted = await self._database.script(
            "reserve_destination", id=job.id, token=job.token, destination=destination, staged=staged
        )
        if not noted:
            await asyncio.to_thread(self._store.delete, [staged])
            return False
        earlier = noted[: noted.index(staged)]
        await asyncio.to_thread(self._store.delete, earlier)
        moved = await asyncio.to_thread(self._store.move, staged, target)
        await self._database.script("forget_staged", destination=destination, staged=[*earlier, staged])
        return moved or await self.place(job, output)  # Another job was writing there at the same moment.
