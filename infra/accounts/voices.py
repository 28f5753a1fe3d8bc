"""Recordings that a key keeps under a name, to be cloned by any number of its jobs."""

import asyncio
import hashlib
import time
import unicodedata

from inkmill.infra.accounts.storage import file_refusal
from inkmill.infra.errors import Conflict
from inkmill.infra.queue.job import Record
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.store import Store, layout


class Voice(Record):
    id: str
    key: str  # its place in the store, which no caller is shown
    name: str
    ref_text: str | None
    bytes: int
    sha256: str
    created: float


class Voices:
    """A voice is private to its owner, and never expires. Its file is written before its record."""

    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store

    async def add(
        self, owner: str, name: str, data: bytes, ref_text: str | None, per_minute: int | None
    ) -> Voice:
        """It is safe to repeat. Another recording under a name that is taken is refused."""
        await asyncio.to_thread(self._store.check_room, len(data))
        voice_id = _id_for(owner, name)
        voice = Voice(
            id=voice_id,
            key=layout.new_voice_key(owner, voice_id),
            name=name,
            ref_text=ref_text,
            bytes=len(data),
            sha256=(await asyncio.to_thread(hashlib.sha256, data)).hexdigest(),
            created=time.time(),
        )
        await asyncio.to_thread(self._store.put, voice.key, data, "application/octet-stream")
        record = voice.model_dump_json()
        outcome, detail = await self._database.script(
            "save_voice", owner=owner, id=voice.id, record=record, bytes=voice.bytes, per_minute=per_minute
        )
        if detail == record:
            return voice
        earlier = Voice.model_validate_json(detail) if outcome == "saved" else None
        if earlier and (earlier.sha256, earlier.ref_text) == (voice.sha256, voice.ref_text):
            # Its file may be gone, after a restore of Redis or an erasure that was cut short.
            await asyncio.to_thread(self._store.move, voice.key, earlier.key)
            return earlier
        await asyncio.to_thread(self._store.delete, [voice.key])
        if earlier:
            message = "You have another voice of that name. Delete it first, or choose another name."
            raise Conflict(message, param="name", code="voice_exists")
        raise file_refusal(outcome, detail, per_minute)

    async def find(self, owner: str, name_or_id: str) -> Voice | None:
        ids = (name_or_id.encode(errors="replace").decode(), _id_for(owner, name_or_id))
        by_id, by_name = await self._database.command("HMGET", Key.VOICES(owner), *ids)
        return Voice.model_validate_json(by_id or by_name) if by_id or by_name else None

    async def all(self, owner: str) -> list[Voice]:
        stored = await self._database.command("HVALS", Key.VOICES(owner))
        return sorted(map(Voice.model_validate_json, stored), key=lambda voice: voice.name.casefold())

    async def read(self, voice: Voice) -> bytes | None:
        return await asyncio.to_thread(self._store.get, voice.key)

    async def erase(self, owner: str, voice: Voice) -> None:
        """The record goes last, so that after an outage the caller can try again."""
        await asyncio.to_thread(self._store.delete, [voice.key])
        await self._database.script("erase_voice", owner=owner, id=voice.id, file=voice.key)

    async def erase_all(self, owner: str) -> None:
        for voice in await self.all(owner):
            await self.erase(owner, voice)


def _id_for(owner: str, name: str) -> str:
    """A name means the same voice in any case, and however its accents are composed."""
    plain = unicodedata.normalize("NFC", name.strip().casefold())
    return "voice_" + hashlib.sha256(f"{owner}\n{plain}".encode(errors="replace")).hexdigest()[:28]
