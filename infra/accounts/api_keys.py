"""API keys. Redis holds a hash of each, so a key is seen once, when it is made."""

import base64
import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Mapping

from inkmill.infra.queue.job import Priority, Record
from inkmill.infra.queue.quota import Quota
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key

_SPELLING = re.compile(r"ink_([0-9a-f]{10})_[0-9a-f]{48}")
USUAL_QUOTA = Quota(
    max_waiting=1000, per_minute=1200, max_priority=Priority.NORMAL, max_stored_bytes=20 * 10**9
)


class ApiKey(Record):
    id: str  # the owner of its jobs, and the public part of the key
    label: str
    digest: str
    webhook_secret: str
    quota: Quota
    operator: bool = False
    created: float
    revoked: float | None = None
    rotations: int = 0
    erased: bool = False  # All that it owned is gone.


class Keyring:
    """The keys that have been created, revoked ones included."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, label: str, quota: Quota, *, operator: bool = False) -> str:
        key_id = secrets.token_hex(5)
        secret = _new_secret(key_id)
        await self._save(
            ApiKey(
                id=key_id,
                label=label,
                digest=_digest(secret),
                webhook_secret=new_webhook_secret(),
                quota=quota,
                operator=operator,
                created=time.time(),
            )
        )
        return secret

    async def revoke(self, key: ApiKey) -> ApiKey:
        """The record stays, so that its jobs' webhooks can be signed and the server still asks for keys."""
        return await self.change(key, revoked=key.revoked or time.time())

    async def rotate(self, key: ApiKey) -> str:
        """Replace the key's secret. The old one stops working at once."""
        secret = _new_secret(key.id)
        await self.change(key, digest=_digest(secret))
        return secret

    async def change(
        self, key: ApiKey, limits: Mapping[str, object] | None = None, **fields: object
    ) -> ApiKey:
        """Set some of a key's limits and fields, and leave the others as they are now."""
        while True:
            earlier = await self._database.command("HGET", Key.API_KEYS(), key.id)
            key = ApiKey.model_validate_json(earlier)
            if fields.get("digest", key.digest) != key.digest:
                key = key.model_copy(update={"rotations": key.rotations + 1})
            key = key.model_copy(update={"quota": key.quota.model_copy(update=limits), **fields})
            if await self._save(key, earlier):
                return key

    async def get(self, key_id: str) -> ApiKey | None:
        stored = await self._database.command("HGET", Key.API_KEYS(), key_id)
        return ApiKey.model_validate_json(stored) if stored else None

    async def identify(self, secret: str) -> ApiKey | None:
        """The key that `secret` belongs to, revoked or not."""
        key = await self.get(spelling[1]) if (spelling := _SPELLING.fullmatch(secret)) else None
        return key if key and hmac.compare_digest(key.digest, _digest(secret)) else None

    async def all(self) -> list[ApiKey]:
        stored = await self._database.command("HVALS", Key.API_KEYS())
        return sorted(map(ApiKey.model_validate_json, stored), key=lambda key: key.created)

    async def page(self, start: int, limit: int) -> tuple[list[ApiKey], int | None]:
        """Oldest first, and the `start` of the next page if there is one. No key is ever removed."""
        ids = await self._database.command("ZRANGE", Key.KEY_ORDER(), start, start + limit)
        stored = await self._database.command("HMGET", Key.API_KEYS(), *ids[:limit]) if ids else []
        return list(map(ApiKey.model_validate_json, stored)), start + limit if len(ids) > limit else None

    async def labelled(self, label: str) -> list[str]:
        """The ids of the keys that have this label."""
        return sorted(await self._database.command("SMEMBERS", Key.LABELLED(label)))

    async def any(self) -> bool:
        return bool(await self._database.command("EXISTS", Key.API_KEYS()))

    async def was_wiped(self) -> bool:
        """Whether Redis has been emptied since this process opened it, which would lose the keys too."""
        return await self._database.stored_format() is None

    async def _save(self, key: ApiKey, earlier: str | None = None) -> bool:
        return bool(
            await self._database.script("save_key", id=key.id, record=key.model_dump_json(), earlier=earlier)
        )


def _new_secret(key_id: str) -> str:
    return f"ink_{key_id}_{secrets.token_hex(24)}"


def new_webhook_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(24)).decode()


def _digest(secret: str) -> str:
    # A slow hash guards guessable passwords. These have 192 random bits.
    return hashlib.sha256(secret.encode()).hexdigest()
