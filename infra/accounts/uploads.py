"""Files that are uploaded once, and named in any number of jobs as `file:ID`."""

import asyncio
import hashlib
import re
import secrets
import time

from inkmill.infra.accounts.storage import file_refusal
from inkmill.infra.queue.job import Record
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.store import Store, StoreAway, layout

_ID_PATTERN = re.compile(r"file_[0-9a-f]{28}")
USUAL_PURPOSE = "user_data"


class Upload(Record):
    id: str
    key: str  # its place in the store, which no caller is shown
    name: str
    content_type: str  # as its sender stated it; a job reads the file by its content
    bytes: int
    sha256: str
    created: float
    purpose: str = USUAL_PURPOSE  # OpenAI's clients state one, and read it back


class Uploads:
    """An upload is private to its owner. Its record is written before its file."""

    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store

    async def add(
        self,
        owner: str,
        data: bytes,
        *,
        name: str,
        content_type: str,
        purpose: str = USUAL_PURPOSE,
        per_minute: int | None = None,
    ) -> Upload:
        await asyncio.to_thread(self._store.check_room, len(data))
        upload_id = f"file_{secrets.token_hex(14)}"
        upload = Upload(
            id=upload_id,
            key=layout.new_upload_key(owner, upload_id),
            name=name,
            content_type=content_type,
            bytes=len(data),
            sha256=(await asyncio.to_thread(hashlib.sha256, data)).hexdigest(),
            created=time.time(),
            purpose=purpose,
        )
        outcome, detail = await self._database.script(
            "save_upload",
            owner=owner,
            id=upload.id,
            record=upload.model_dump_json(),
            bytes=upload.bytes,
            per_minute=per_minute,
        )
        if outcome != "saved":
            raise file_refusal(outcome, detail, per_minute)
        try:
            await asyncio.to_thread(self._store.put, upload.key, data, "application/octet-stream")
        except StoreAway:
            await self.forget(owner, upload.id)
            raise
        return upload

    async def get(self, owner: str, upload_id: str) -> Upload | None:
        stored = await self._database.command("HGET", Key.UPLOADS(owner), upload_id)
        return Upload.model_validate_json(stored) if stored else None

    async def all(self, owner: str) -> list[Upload]:
        """Newest first."""
        stored = await self._database.command("HVALS", Key.UPLOADS(owner))
        return sorted(map(Upload.model_validate_json, stored), key=lambda upload: -upload.created)

    async def use(self, owner: str, upload_id: str) -> bytes | None:
        """Return the file's content, and restart its retention period."""
        if not _ID_PATTERN.fullmatch(upload_id):
            return None
        stored = await self._database.script("use_upload", owner=owner, id=upload_id)
        if not stored:
            return None
        return await asyncio.to_thread(self._store.get, Upload.model_validate_json(stored).key)

    async def erase(self, owner: str, upload: Upload) -> None:
        await asyncio.to_thread(self._store.delete, [upload.key])
        await self.forget(owner, upload.id)

    async def erase_all(self, owner: str) -> None:
        for upload in await self.all(owner):
            await self.erase(owner, upload)

    async def expired(self, age_seconds: float, limit: int) -> list[tuple[str, str]]:
        """The owner and id of uploads that have not been used for `age_seconds`."""
        found = await self._database.script("expired", part="uploads", age_seconds=age_seconds, limit=limit)
        return [tuple(name.split("/")) for name in found]

    async def forget(self, owner: str, upload_id: str) -> None:
        """Erase the record alone. The sweep removes a file that has none."""
        await self._database.script("erase_upload", owner=owner, id=upload_id)
