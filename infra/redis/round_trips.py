"""Lets commands share a trip to Redis, and with it a system call and a sync of Redis's disk."""

import asyncio
from collections import deque
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.client import NEVER_DECODE
from redis.exceptions import ReadOnlyError, RedisError

from inkmill.infra.redis.keyspace import Key


class Command(NamedTuple):
    words: tuple[str | bytes | memoryview | bytearray, ...]
    binary: bool  # Its reply stays bytes.


_REPLICA_MILLISECONDS = 1000
_WOKEN_AT_ONCE = 2


class TooFewReplicas(RedisError):
    """The primary has run the commands, but a failover now could undo them."""


class RoundTrips:
    """Sends one batch of commands at a time. Those that are asked meanwhile form the next batch.

    With `replicas`, each trip ends by waiting until that many have caught up with the primary.
    """

    def __init__(self, redis: Redis, replicas: int = 0) -> None:
        self.replicated_until = 0.0  # on Redis's clock
        self._replicas = replicas
        self._redis = redis
        self._encoder = redis.connection_pool.get_encoder()  # type: ignore[no-untyped-call]
        self._waiting: dict[asyncio.Future[Any], Command] = {}
        self._answered: deque[tuple[asyncio.Future[Any], Any]] = deque()
        self._traveller: asyncio.Task[None] | None = None

    async def ask(self, name: str, *words: str | bytes | float, binary: bool = False) -> Any:
        """Return this command's reply, or raise its error. Another command's error does not affect it."""
        command = Command((name, *map(self._encoder.encode, words)), binary)
        reply = asyncio.get_running_loop().create_future()
        self._waiting[reply] = command
        if self._traveller is None or self._traveller.done():
            self._traveller = asyncio.create_task(self._travel())
        return await reply

    async def _travel(self) -> None:
        while trip := {reply: command for reply, command in self._waiting.items() if not reply.cancelled()}:
            self._waiting = {}
            answers = await self._send(list(trip.values()))
            is_delivering = bool(self._answered)
            self._answered.extend(zip(trip, answers, strict=True))
            if not is_delivering:
                self._deliver()

    def _deliver(self) -> None:
        """Wake a few callers in each pass of the event loop, so that Redis works while this process does.

        If all woke at once, they would all ask again in one trip, during which this process would be idle.
        """
        for _ in range(min(_WOKEN_AT_ONCE, len(self._answered))):
            reply, answer = self._answered.popleft()
            if reply.cancelled():
                continue
            if isinstance(answer, Exception):
                reply.set_exception(answer)
            else:
                reply.set_result(answer)
        if self._answered:
            asyncio.get_running_loop().call_soon(self._deliver)

    async def _send(self, commands: list[Command]) -> list[Any]:
        pipeline = self._redis.pipeline(transaction=False)
        for command in commands:
            options = {NEVER_DECODE: True} if command.binary else {}
            pipeline.pipeline_execute_command(*command.words, **options)  # type: ignore[no-untyped-call]
        if self._replicas:
            pipeline.time()
            # WAIT covers only this connection's last write, and a command that was resent writes nothing.
            pipeline.publish(Key.BARRIER(), "")
            pipeline.wait(self._replicas, _REPLICA_MILLISECONDS)
        try:
            answers = await pipeline.execute(raise_on_error=False)
            if any(isinstance(answer, ReadOnlyError) for answer in answers):
                await self._look_up_again()
            if self._replicas:
                await self._confirm(*answers[len(commands) :])
        except Exception as error:
            return [error] * len(commands)
        return answers[: len(commands)]

    async def _confirm(self, clock: Any, barrier: Any, replicas: Any) -> None:
        for answer in (clock, barrier, replicas):
            if isinstance(answer, Exception):
                raise answer
        if replicas < self._replicas:
            await self._look_up_again()
            raise TooFewReplicas(
                f"{replicas} of {self._replicas} replicas have caught up (--redis-replicas)."
            )
        seconds, microseconds = clock
        self.replicated_until = seconds + microseconds / 1e6

    async def _look_up_again(self) -> None:
        """Drop the idle connections, because after a failover the same name leads to another server."""
        await self._redis.connection_pool.disconnect(inuse_connections=False)
