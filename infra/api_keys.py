"""API keys. Redis holds a hash of each, so a key is seen once, when it is made."""

import base64
import hashlib
import hmac
import re
import secrets
import time

from inkmill.infra.database import Database
from inkmill.infra.job import Priority, Record
from inkmill.infra.keyspace import Key

_SPELLING = re.compile(r"ink_([0-9a-f]{10})_[0-9a-f]{48}")


class Quota(Record):
    """`None` is no limit."""

    max_waiting: int | None = None
    per_minute: int | None = None
    max_priority: Priority = Priority.HIGH


class ApiKey(Record):
    id: str  # the owner of its jobs, and the public part of the key
    label: str
    digest: str
    webhook_secret: str
    quota: Quota
    operator: bool = False
    created: float
    revoked: float | None = None


class Keyring:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, label: str, quota: Quota, *, operator: bool = False) -> str:
        key_id = secrets.token_hex(5)
        secret = f"ink_{key_id}_{secrets.token_hex(24)}"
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

    async def revoke(self, key: ApiKey) -> None:
        """The record stays: its jobs' webhooks are still signed, and the server does not fall open."""
        await self._save(key.model_copy(update={"revoked": key.revoked or time.time()}))

    async def get(self, key_id: str) -> ApiKey | None:
        stored = await self._database.command("HGET", Key.API_KEYS(), key_id)
        return ApiKey.model_validate_json(stored) if stored else None

    async def identify(self, secret: str) -> ApiKey | None:
        """The key that `secret` is, revoked or not."""
        key = await self.get(spelling[1]) if (spelling := _SPELLING.fullmatch(secret)) else None
        return key if key and hmac.compare_digest(key.digest, _digest(secret)) else None

    async def all(self) -> list[ApiKey]:
        stored = await self._database.command("HVALS", Key.API_KEYS())
        return sorted(map(ApiKey.model_validate_json, stored), key=lambda key: key.created)

    async def any(self) -> bool:
        return bool(await self._database.command("EXISTS", Key.API_KEYS()))

    async def _save(self, key: ApiKey) -> None:
        await self._database.script("save_key", id=key.id, record=key.model_dump_json())


def new_webhook_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(24)).decode()


def _digest(secret: str) -> str:
    # A slow hash guards guessable passwords. These have 192 random bits.
    return hashlib.sha256(secret.encode()).hexdigest()
