"""Who is calling, and what they may do."""

import hmac
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request

from inkmill.api.outbound import is_loopback
from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.errors import Forbidden, KeyRevoked, Misconfigured, Unauthorized
from inkmill.infra.queue.job import Job
from inkmill.infra.queue.quota import OPERATOR, Quota
from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import comma_separated
from inkmill.infra.store import StoreAway

_UNLIMITED = Quota()


@dataclass(frozen=True)
class Caller:
    owner: str
    base_url: str  # where they reached the API
    operator: bool = True  # may reach anyone's job
    quota: Quota = _UNLIMITED
    job_created: float | None = None  # for a link's holder, since a later job may have the same id

    def may_see(self, job: Job) -> bool:
        if self.job_created is not None:
            return job.created == self.job_created
        return self.operator or job.owner == self.owner


class Authenticator:
    """Tells who is calling. A loopback server is open to all until it has had a key."""

    def __init__(self, keyring: Keyring, settings: Settings, webhook_secret: str) -> None:
        self._keyring = keyring
        self._settings = settings
        self._fixed_key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self._local = is_loopback(settings.host)
        self._webhook_secret = webhook_secret
        self._has_had_keys = False
        self.keys_in_doubt = False  # Redis may have been restored, and the store's journal is unread.

    async def check_exposure(self) -> None:
        await self.note_keys()
        if not (self._local or self._fixed_key or self._settings.no_auth or self._has_had_keys):
            raise Misconfigured(
                f"--host {self._settings.host} is reachable from other machines, and no API key exists. "
                "Set --api-key, or run `inkmill keys create LABEL`; --no-auth lets everyone in."
            )

    async def identify(self, request: Request) -> Caller:
        host = request.headers.get("host", "localhost")
        base_url = base_url_of(request)
        scheme, _, secret = request.headers.get("authorization", "").strip().partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        if self._fixed_key and hmac.compare_digest(secret.encode("latin-1"), self._fixed_key):
            return Caller(OPERATOR, base_url)
        if not self._settings.no_auth and (key := await self._keyring.identify(secret)):
            self._has_had_keys = True
            if key.revoked:
                raise KeyRevoked
            if self.keys_in_doubt:
                raise StoreAway("Redis has restarted, so keys wait for the store's journal.", lasting=False)
            return Caller(key.id, base_url, key.operator, key.quota)
        if self._settings.no_auth or await self._is_open():
            self._refuse_other_sites(host, request.headers.get("origin"))
            return Caller(OPERATOR, base_url)
        problem = "This API key is not valid" if secret else "This server needs an API key"
        raise Unauthorized(f"{problem}. Send one as the header `Authorization: Bearer KEY`.")

    async def webhook_secret(self, owner: str) -> str:
        key = None if owner == OPERATOR else await self._keyring.get(owner)
        return key.webhook_secret if key else self._webhook_secret

    async def note_keys(self) -> None:
        """Remember that keys exist, so that emptying or rolling back Redis does not open the server."""
        self._has_had_keys = self._has_had_keys or await self._keyring.any()

    async def _is_open(self) -> bool:
        if not self._local or self._fixed_key:
            return False
        await self.note_keys()
        return not self._has_had_keys and not await self._keyring.was_wiped()

    def _refuse_other_sites(self, host: str, origin: str | None) -> None:
        """With no key to ask for, any web page could call the API, directly or by DNS rebinding."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if self._local and not is_loopback(name):
            raise Forbidden(
                "This server has no API key, so it answers only to localhost. Set one to use another Host.",
                param="Host",
                code="host_not_allowed",
            )
        invited = origin in comma_separated(self._settings.cors_origins)  # by name: `*` is not enough here
        if origin is not None and not invited and origin.lower().partition("://")[2] != host.lower():
            raise Forbidden(
                "This server has no API key, so it answers only the web sites that --cors-origins names.",
                param="Origin",
                code="origin_not_allowed",
            )


def base_url_of(request: Request) -> str:
    """Where the caller reached the API."""
    host = request.headers.get("host", "localhost")
    return f"{request.scope['scheme']}://{host}{request.scope.get('root_path', '')}"


async def authenticate(request: Request) -> Caller:
    """Call it before reading the body, so that no body is read from a caller with no key."""
    authenticator: Authenticator = request.app.state.service.authenticator
    caller = await authenticator.identify(request)
    request.state.owner = caller.owner
    return caller
