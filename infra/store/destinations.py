"""Puts outputs under their owners' own names. Redis records which output holds each name.

A note in the store does too, because Redis forgets with the job, or with a restore.

A worker stages copies under names of its own, and Redis decides which of them go into place. Before a move,
the worker deletes every copy that was staged earlier for that destination. So a worker that wakes up late
has nothing left to move.

A name that was asked for goes before one that was derived, whose file then moves aside to a free name.
"""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import TypedDict

from inkmill.infra.errors import Unavailable
from inkmill.infra.queue.job import Job, Output
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.store import Store, layout

_NOTE = ".holder"  # ends the name of a staged copy's note


class OutputMissing(Exception):
    """The store has lost an output that it had taken."""


class _Holder(TypedDict):
    job: str
    serial: str
    index: int


class _File(TypedDict):
    key: str
    staged: str
    digest: str
    noted: str
    holder: _Holder


class Destinations:
    def __init__(self, database: Database, store: Store, queue: JobQueue) -> None:
        self._database = database
        self._queue = queue
        self._store = store

    async def place(self, job: Job, outputs: Sequence[Output]) -> bool:
        """Copy all of a job's outputs to their destinations. Returns False if the claim no longer stands."""
        latest = await self._queue.get(job.id)  # An output may have moved aside since the claim.
        placed = latest.placed if latest else []
        files = []
        for output in sorted(outputs, key=lambda output: output.index):
            key = placed[output.index] if placed else await self._choose_key(job, output.index)
            data = await asyncio.to_thread(self._store.get, output.key)
            if data is None:
                raise OutputMissing
            holder = _Holder(job=job.id, serial=str(job.serial), index=output.index)
            staged = layout.output_key(job.id, job.token, output.index, "staged")
            files.append(await self._stage(key, staged, data, output.content_type, holder))
        held = await self._database.command("HGET", Key.HOLDERS(job.owner), files[0]["key"])
        if held and await self._is_still_arriving(held, job):
            raise _busy()
        aside = await self._stage_aside(job, files[0], held, outputs[0].content_type)
        verdict = await self._database.script(
            "reserve_destinations", id=job.id, token=job.token, files=files, held=held, aside=aside
        )
        if aside:
            files.insert(0, aside)
        if verdict == "again":
            raise _busy()
        if verdict != "lost":
            for file, earlier in zip(files, verdict, strict=True):
                if earlier is not None:
                    if not await asyncio.to_thread(self._move, file["staged"], file["key"], earlier):
                        raise _busy()  # Whoever deleted the copy may put nothing in its place.
                    done = [*earlier, file["staged"]]
                    await self._database.script("forget_staged", destination=file["digest"], staged=done)
        copies = {_aside_copy(job), *(file["staged"] for file in files)}  # An earlier try may have left one.
        await asyncio.to_thread(self._store.delete, _with_notes(list(copies)))
        return bool(verdict != "lost")

    async def erase(self, job: Job) -> None:
        """Delete those of an ended job's destinations that still hold its files."""
        placed = await self._database.script("pin_destinations", id=job.id)
        for key, output in zip(placed, job.outputs, strict=False):
            for each in layout.with_former_keys(key) if output.index else [key]:
                await self._erase_at(each, job, output)

    async def _erase_at(self, key: str, job: Job, output: Output) -> None:
        """The staged copies go first, so that nothing arrives meanwhile. Their workers try again."""
        erasing = partial(
            self._database.script, "erase_destination", id=job.id, digest=layout.destination_digest(key)
        )
        await asyncio.to_thread(self._store.delete, _with_notes(await erasing()))
        if str(job.serial) in (holder["serial"] for holder in await self._known_holders(job.owner, key)):
            await asyncio.to_thread(self._delete_if_same, key, output)
        await erasing(done=True)

    async def _choose_key(self, job: Job, index: int) -> str:
        assert job.order.destination
        for taken in count():
            key = layout.destination_key(job.owner, job.order.destination, index, taken)
            if index == 0 or not await self._was_named(job.owner, key):
                break
        return key

    async def _was_named(self, owner: str, key: str) -> bool:
        """Whether someone asked for this very name. A file with no known holder counts as such."""
        if holder := await self._holder(owner, key):
            return holder["index"] == 0
        return await asyncio.to_thread(self._store.exists, key)

    async def _holder(self, owner: str, key: str) -> _Holder | None:
        """Where Redis and the note differ, as after a restore, it judges as the script does."""
        known = await self._known_holders(owner, key)
        return max(known, key=lambda holder: (holder["index"] == 0, int(holder["serial"])), default=None)

    async def _known_holders(self, owner: str, key: str) -> list[_Holder]:
        texts = (await self._database.command("HGET", Key.HOLDERS(owner), key), await self._noted(key))
        return [_read_holder(text) for text in texts if text]

    async def _is_still_arriving(self, held: str, job: Job) -> bool:
        """Whether another job is moving a file aside to this name. Until then, it cannot be moved on."""
        mover_id = json.loads(held).get("mover")
        if mover_id in (None, job.id):
            return False
        mover = await self._queue.get(mover_id)
        return bool(mover and mover.placed and not mover.status.ended)

    async def _stage(self, key: str, staged: str, data: bytes, content_type: str, holder: _Holder) -> _File:
        await asyncio.to_thread(self._store.check_name, key)
        await asyncio.to_thread(self._store.put, staged, data, content_type)
        await asyncio.to_thread(
            self._store.put, staged + _NOTE, json.dumps(holder).encode(), "application/json"
        )
        digest = layout.destination_digest(key)
        return _File(key=key, staged=staged, digest=digest, noted=await self._noted(key), holder=holder)

    async def _stage_aside(self, job: Job, first: _File, held: str | None, content_type: str) -> _File | None:
        """If an output has `first`'s name only by derivation, stage it for a free name."""
        known = [_read_holder(text) for text in (held, first["noted"]) if text]
        derived = [holder for holder in known if holder["index"]]
        if not derived:
            return None
        holder = max(derived, key=lambda holder: int(holder["serial"]))
        data = await self._held_file(first["key"], holder)
        if data is None:
            return None
        for taken in count(1):
            key = layout.aside_key(first["key"], taken)
            if other := await self._holder(job.owner, key):
                if other == holder:  # An earlier attempt began to move it there.
                    break
            elif not await asyncio.to_thread(self._store.exists, key):
                break
        return await self._stage(key, _aside_copy(job), data, content_type, holder)

    async def _held_file(self, key: str, holder: _Holder) -> bytes | None:
        """A job's own file comes first, because its copy may not be in place yet."""
        job = await self._queue.get(holder["job"])
        if job and str(job.serial) == holder["serial"]:
            own = [output.key for output in job.outputs if output.index == holder["index"]]
            if own and (data := await asyncio.to_thread(self._store.get, own[0])):  # A backup may lack it.
                return data
        data = await asyncio.to_thread(self._store.get, key)
        noted = await self._noted(key)  # A note moves before its file, so it is read after it.
        return data if not noted or _read_holder(noted) == holder else None

    def _move(self, staged: str, key: str, earlier: Sequence[str]) -> bool:
        """The note goes first, so that no file is in place without one."""
        self._store.delete(_with_notes(earlier))
        self._store.move(staged + _NOTE, layout.holder_note_key(key))
        return self._store.move(staged, key)

    async def _noted(self, key: str) -> str:
        """A destination's holder by the store's own note, as JSON. It is empty if there is none."""
        return (await asyncio.to_thread(self._store.get, layout.holder_note_key(key)) or b"").decode()

    def _delete_if_same(self, key: str, output: Output) -> None:
        """A Redis that was restored does not know of the jobs that have written there since."""
        digest = hashlib.sha256()
        for piece in self._store.pieces(key):
            digest.update(piece)
        if digest.hexdigest() == output.sha256:
            self._store.delete([key, layout.holder_note_key(key)])


def _aside_copy(job: Job) -> str:
    return layout.output_key(job.id, job.token, 0, "aside")


def _busy() -> Unavailable:
    cause = "Another job has just taken it, or its file is being moved or erased."
    return Unavailable("A destination is in use.", code="destination_busy", cause=cause)


def _read_holder(text: str) -> _Holder:
    fields = json.loads(text)
    return _Holder(job=fields["job"], serial=str(fields["serial"]), index=fields["index"])


def _with_notes(staged: Sequence[str]) -> list[str]:
    return [*staged, *(key + _NOTE for key in staged)]
