"""The connection to Redis: scripts, commands and subscriptions, with every outage as `Unavailable`."""

import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any, NoReturn, TypeVar

import tenacity
from redis import exceptions
from redis.asyncio import Redis
from rq.utils import utcformat

from inkmill.infra.clock import time_bounds
from inkmill.infra.errors import Misconfigured, Unavailable, Unreachable
from inkmill.infra.redis import checks, keyspace
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.redis.replicas import Replicas
from inkmill.infra.redis.round_trips import RoundTrips
from inkmill.infra.redis.url import TIMEOUT_SECONDS, is_sentinel, open_pool

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_SHARED_LUA = "prelude across_models mirror storage turns usage outbox groups transitions snapshot admission"
_REFUSALS = ("MISCONF", "BUSY", "NOREPLICAS", "MASTERDOWN", "UNBLOCKED")


class FormatChanged(Unavailable):
    """A script found data of another format than it was written for, and did nothing."""


class Database:
    """One process's way to Redis. Every change is a script, and every script is safe to send twice.

    A script that may write returns only once the replicas that are wanted have caught up with it.
    """

    def __init__(self, url: str, replicas: int | None = None, *, accept_loss: bool = False) -> None:
        self.replicas = Replicas(replicas, expected=is_sentinel(url))
        self._accept_loss = accept_loss
        self._redis = Redis.from_pool(open_pool(url))
        self._reads = RoundTrips(self._redis)
        self._writes = RoundTrips(self._redis, replicas or 1)
        self._digests: dict[str, str] = {}

    async def open(self, patience_seconds: float = 10) -> None:
        """Wait for Redis, and check that it can be trusted with jobs. Raises Misconfigured."""
        for warning in await reach(self._check_and_mark, patience_seconds):
            log.warning(warning)

    async def check(self) -> list[str]:
        """Return warnings, and change nothing. Raises Misconfigured, or Unavailable if Redis is away."""
        try:
            info = await self.command("INFO")  # Hosted services allow it where they forbid CONFIG.
            checks.check_server(info)
            self.replicas.see(info)
            if not self.replicas.wanted and not self._accept_loss:
                checks.check_persistence(info)
            stored = await self.stored_format()
            if stored not in (None, str(keyspace.FORMAT)):
                raise Misconfigured(checks.wrong_format(str(stored)))
            commands = checks.needed_commands(self.replicas.wanted)
            checks.check_rights(await self.script("check_rights", commands=commands))
        except Unavailable as outage:
            if isinstance(outage.__cause__, exceptions.NoPermissionError):
                raise checks.lacking_rights(str(outage.__cause__)) from None
            raise
        warnings = ["Redis has no replica to fail over to."] if self.replicas.missing else []
        if not self.replicas.wanted and await self._syncs_late():
            warnings.append("Redis's appendfsync is not always, so a crash can lose its last second or two.")
        return warnings

    async def stored_format(self) -> str | None:
        """None if no process has used this Redis yet."""
        stored: str | None = await self.command("HGET", Key.FORMAT(), "format")
        return stored

    async def close(self) -> None:
        await self._redis.aclose()

    def is_replicated(self, moment: float) -> bool:
        """Whether the replicas have every change up to `moment`, which is a time on Redis's clock."""
        return not self.replicas.wanted or moment < self._writes.replicated_until

    async def command(self, name: str, *words: str | float, binary: bool = False) -> Any:
        """Run a command that only reads. With `binary`, its reply stays bytes."""
        with _outages():
            return await self._reads.ask(name, *words, binary=binary)

    async def script(
        self, name: str, replicated: bool = False, /, *, blobs: Sequence[bytes] = (), **arguments: object
    ) -> Any:
        """Run `lua/NAME.lua`, which sees the arguments as the table `args`. A NAME with a / is a path.

        `replicated` makes a script that only reads wait for the replicas too. `blobs` come last in `ARGV`.
        """
        source = _source(name)
        only_reads = source.startswith("#!lua flags=no-writes")
        if self.replicas.take_look():
            self.replicas.see(await self.command("INFO", "replication"))
        waits = self.replicas.wanted and (replicated or not only_reads)
        trips = self._writes if waits else self._reads
        given = {name: value for name, value in arguments.items() if value is not None}
        words: tuple[Any, ...] = (
            0,
            json.dumps(given),
            utcformat(datetime.now(UTC)),
            secrets.token_hex(8),
            *time_bounds(),
            *blobs,
        )
        with _outages():
            if name in self._digests:
                with suppress(exceptions.NoScriptError):  # Redis forgets its scripts when it restarts.
                    return await trips.ask("EVALSHA", self._digests[name], *words)
            self._digests[name] = await trips.ask("SCRIPT LOAD", source)
            return await trips.ask("EVALSHA", self._digests[name], *words)

    async def shared(self, name: str) -> str | None:
        """Read a value that every process of the installation shares."""
        value: str | None = await self.command("HGET", Key.INSTALLATION(), name)
        return value

    async def share(self, name: str, value: str) -> None:
        await self.script("share", name=name, value=value, replace=True)

    async def lasting(self, name: str, first_value: str) -> str:
        """Read a shared value. If no process has set it yet, it becomes `first_value`."""
        return await self.shared(name) or str(await self.script("share", name=name, value=first_value))

    async def take_chore(self, chore: str, seconds: float) -> bool:
        """Whether this process should do the chore. Only one is told so in each period of `seconds`."""
        return bool(await self.script("take_chore", chore=chore, milliseconds=max(1, round(seconds * 1000))))

    async def listen(self, channels: Sequence[str], hear: Callable[[str, str | None], None]) -> NoReturn:
        """Call `hear(channel, message)` for ever. The message is None if some may have been lost."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Unavailable), wait=tenacity.wait_fixed(0.2)
        )
        while True:
            await retrying(self._listen, channels, hear)

    async def _syncs_late(self) -> bool:
        """False where CONFIG is forbidden, which hosted services do by an ACL or by renaming it."""
        with suppress(exceptions.ResponseError, Unavailable):
            if not await self.script("check_rights", commands=[["CONFIG", "GET", "appendfsync"]]):
                policy = await self.command("CONFIG", "GET", "appendfsync")
                return "everysec" in policy or "no" in policy
        return False

    async def _check_and_mark(self) -> list[str]:
        warnings = await self.check()
        if await self.stored_format() is None:
            await self.script("set_format", value=keyspace.FORMAT)
        return warnings

    async def _listen(self, channels: Sequence[str], hear: Callable[[str, str | None], None]) -> None:
        with _outages():
            async with self._redis.pubsub() as subscription:
                await subscription.subscribe(*channels)
                silences = 0
                while silences < 2:  # The second follows a ping, so the connection is dead.
                    message = await subscription.get_message(timeout=TIMEOUT_SECONDS)
                    if message is None:
                        silences += 1
                        await subscription.ping(secrets.token_hex(4))
                        continue
                    silences = 0
                    if message["type"] == "message":
                        hear(message["channel"], message["data"])
                    elif message["type"] == "subscribe":
                        hear(message["channel"], None)


async def reach(action: Callable[[], Awaitable[Result]], patience_seconds: float) -> Result:
    """Repeat `action` until Redis answers. One that is loading its files may take any time."""

    def gives_up(state: tenacity.RetryCallState) -> bool:
        outage = state.outcome.exception() if state.outcome else None
        is_loading = outage and isinstance(outage.__cause__, exceptions.BusyLoadingError)
        return not is_loading and (state.seconds_since_start or 0) > patience_seconds

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        wait=tenacity.wait_fixed(0.1),
        stop=gives_up,
        reraise=True,
    )
    try:
        return await retrying(action)
    except Unavailable as outage:
        raise Unreachable(f"Cannot use the Redis at --redis-url. {outage.cause}") from None


@cache
def _source(name: str) -> str:
    folder = files(__package__) / "lua"
    path = f"{name}.lua" if "/" in name else f"lua/{name}.lua"
    flags, _, body = (files(__package__) / path).read_text().partition("\n")
    shared = [(folder / f"_{part}.lua").read_text() for part in _SHARED_LUA.split()]
    return "\n".join([flags, keyspace.as_lua(), *shared, body])


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except exceptions.OutOfMemoryError as error:
        message = "The queue's database is full. Jobs already accepted go on; try again later."
        raise Unavailable(message, code="redis_full", cause="Redis has reached its maxmemory.") from error
    except (exceptions.RedisError, OSError) as error:
        if str(error).startswith("FORMAT "):
            message = "The queue's database is being upgraded. Try again later."
            cause = checks.wrong_format(str(error).removeprefix("FORMAT "))
            raise FormatChanged(message, code="redis_unavailable", cause=cause) from error
        if type(error) is exceptions.ResponseError and not str(error).startswith(_REFUSALS):
            raise
        message = "The queue's database is not answering. Try again shortly."
        cause = f"{type(error).__name__}: {error}"
        raise Unavailable(message, code="redis_unavailable", cause=cause) from error
