"""The adapters that keys upload. The store alone records them, so a worker needs nothing else to read one."""

import asyncio
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from inkmill.infra.accounts.storage import Storage
from inkmill.infra.errors import KeyRevoked, Unavailable
from inkmill.infra.store import Store, layout

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_VERSION = re.compile(r"([0-9]+)-[0-9a-f]{32}")  # A file that is still being written has a longer name.
_WRITERS = ThreadPoolExecutor(16, "lora")  # A slow upload must not hold a thread that requests need.


class KeptLora(NamedTuple):
    version: int  # The microsecond at which it was uploaded. Of one name's files, the latest counts.
    name: str
    key: str
    bytes: int


def kept_loras(store: Store, owner: str, name: str | None = None) -> dict[str, KeptLora]:
    """An owner's adapters by name, or only the one that is named. It blocks."""
    if name is not None and not NAME.fullmatch(name):
        return {}
    return {lora.name: lora for lora in _versions(store, owner, name)}


def _versions(store: Store, owner: str, name: str | None) -> list[KeptLora]:
    found = []
    for file in store.scan(layout.lora_folder(owner, name)):
        *_, own_name, last = file.key.split("/")
        if version := _VERSION.fullmatch(last):
            found.append(KeptLora(int(version[1]), own_name, file.key, file.size))
    return sorted(found)


class KeptLoras:
    """An adapter is private to its owner, never expires, and counts towards `max_stored_bytes`."""

    def __init__(self, store: Store, storage: Storage) -> None:
        self._store = store
        self._storage = storage

    async def all(self, owner: str, name: str | None = None) -> dict[str, KeptLora]:
        return await asyncio.to_thread(kept_loras, self._store, owner, name)

    async def put(self, owner: str, name: str, file: BinaryIO, size: int) -> KeptLora:
        """An earlier file of this name stays until the new one is whole. `file` is read on another thread."""
        earlier = (await self.all(owner, name)).get(name)
        version = max(time.time_ns() // 1000, earlier.version + 1 if earlier else 0)
        lora = KeptLora(version, name, layout.new_lora_key(owner, name, version), size)
        await self._storage.reserve(owner, f"lora:{name}", size)
        try:
            await asyncio.get_running_loop().run_in_executor(_WRITERS, self._store.put_stream, lora.key, file)
        except BaseException:
            with suppress(Unavailable):
                await self._settle(owner, name)
            raise
        await self._settle(owner, name)
        return lora

    async def erase(self, owner: str, name: str) -> None:
        await self._empty(layout.lora_folder(owner, name))
        await self._storage.release(owner, f"lora:{name}")

    async def erase_all(self, owner: str) -> None:
        await self._empty(layout.lora_folder(owner))
        await self.recount(owner)

    async def settle_abandoned(self, age_seconds: float) -> None:
        """Count what is really stored for uploads that began this long ago, and whose end nobody saw."""
        while reservations := await self._storage.overdue(age_seconds):
            for owner, name in reservations:
                with suppress(KeyRevoked):
                    await self._settle(owner, name.removeprefix("lora:"))

    async def abort_begun_before(self, moment: float) -> None:
        is_unwanted = partial(layout.lora_begun_before, moment=moment)
        await asyncio.to_thread(self._store.abort_streams, layout.LORAS, is_unwanted)

    async def recount_all(self, also: Iterable[str]) -> None:
        """A restored Redis counts the adapters of its backup's time, but the store has today's.

        `also` names the owners who may have deleted all of theirs, and whom the store would then not show.
        """
        files = await asyncio.to_thread(list, self._store.scan(layout.LORAS))
        paths = [file.key.split("/") for file in files]
        for owner in {path[1] for path in paths if _VERSION.fullmatch(path[-1])}.union(also):
            await self.recount(owner)

    async def recount(self, owner: str) -> None:
        """Count the adapters that the store has, and no others."""
        with suppress(KeyRevoked):
            for name, lora in (await self.all(owner)).items():
                await self._storage.recount(owner, f"lora:{name}", lora.bytes)
        # The store is listed again, since an adapter may have been deleted just before it was counted.
        counted = {name for name in await self._storage.names(owner) if name.startswith("lora:")}
        for name in counted - {f"lora:{name}" for name in await self.all(owner)}:
            await self._storage.release(owner, name)

    async def _empty(self, folder: str) -> None:
        """Uploads that are still unfinished go too."""
        await asyncio.to_thread(self._store.abort_streams, folder, lambda key: True)
        files = await asyncio.to_thread(list, self._store.scan(folder))
        await asyncio.to_thread(self._store.delete, [file.key for file in files])

    async def _settle(self, owner: str, name: str) -> None:
        """Keep and count only the latest whole file, since uploads may fail, or race with each other."""
        versions = await asyncio.to_thread(_versions, self._store, owner, name)
        if not versions:
            await self._storage.release(owner, f"lora:{name}")
            return
        *older, latest = versions
        await asyncio.to_thread(self._store.delete, [lora.key for lora in older])
        try:
            await self._storage.recount(owner, f"lora:{name}", latest.bytes)
        except KeyRevoked:  # The key may have been erased while the file was on its way.
            await self.erase(owner, name)
            raise
