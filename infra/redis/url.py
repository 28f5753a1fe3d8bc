"""Turns --redis-url into a pool of connections: to one server, or to the primary that Sentinels name."""

import re
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from inkmill.infra.errors import Misconfigured

TIMEOUT_SECONDS = 5
_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT_SECONDS = 1  # It is short because there are other Sentinels to ask.
# A /, # or ? ends the address early, so the start of the password would be taken for a port.
_BARE_PASSWORD = re.compile(r"rediss?://[^@/?#]*(/[^?]*|#.*|\?[^=]*)@")


def is_sentinel(url: str) -> bool:
    return url.startswith(("redis+sentinel://", "rediss+sentinel://"))


def open_pool(url: str) -> ConnectionPool:
    """It connects to nothing yet. Raises Misconfigured, which never quotes the URL."""
    if _BARE_PASSWORD.match(url):
        raise Misconfigured("In --redis-url, percent-encode a password's /, # and ? as %2F, %23 and %3F.")
    options: dict[str, Any] = {
        "socket_timeout": TIMEOUT_SECONDS,
        "socket_connect_timeout": TIMEOUT_SECONDS,
        # One retry replaces a pooled connection that a restart closed. Callers decide on any more.
        "retry": Retry(NoBackoff(), 1, supported_errors=(exceptions.ConnectionError,)),
        "decode_responses": True,
        "protocol": 2,
    }
    try:
        pool = _sentinel_pool(url, options) if is_sentinel(url) else ConnectionPool.from_url(url, **options)
        pool.make_connection()  # type: ignore[no-untyped-call]  # This checks the options.
    except (ValueError, TypeError, exceptions.RedisError):
        raise Misconfigured(
            "--redis-url must be a redis://, rediss:// or unix:// URL, or "
            "redis+sentinel://HOST:PORT[,HOST:PORT]/NAME[/DB], with only options of redis-py."
        ) from None
    return pool


def _sentinel_pool(url: str, options: dict[str, Any]) -> ConnectionPool:
    """The URL's user and password are the primary's. The Sentinels' own are `sentinel_` options."""
    scheme, _, rest = url.partition("+sentinel://")
    authority, _, rest = rest.partition("/")
    path, _, query = rest.partition("?")
    credentials, _, hosts = authority.rpartition("@")
    name, _, database = path.rstrip("/").partition("/")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not name or not all(address.hostname for address in addresses):
        raise ValueError("A host or the primary's name is missing.")

    given: dict[str, Any] = dict(parse_url(f"redis://{credentials}@primary/{int(database or 0)}?{query}"))
    del given["host"]
    if scheme == "rediss":
        given["ssl"] = True
    sentinel_options = {option: value for option, value in given.items() if option.startswith("ssl")}
    sentinel_options |= {
        "username": given.pop("sentinel_username", None),
        "password": given.pop("sentinel_password", None),
        "socket_timeout": _SENTINEL_TIMEOUT_SECONDS,
        "socket_connect_timeout": _SENTINEL_TIMEOUT_SECONDS,
        "protocol": 2,
    }
    sentinels = Sentinel(
        [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs=sentinel_options,
    )
    return SentinelConnectionPool(unquote(name), sentinels, **options | given)  # type: ignore[no-untyped-call]
