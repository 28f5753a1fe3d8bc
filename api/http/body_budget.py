"""Bounds the memory of request bodies: the size of each, and how many large ones are held at once."""

import asyncio
import gc
from collections import Counter

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope

from inkmill.infra.errors import Stalled, TooLarge, TooMany

_SMALL_BYTES = 1 << 18  # about what a connection buffers anyway
_BODIES, _BODIES_PER_OWNER = 4, 2  # of the largest size, so that one owner's slow uploads leave room
_STREAMS_PER_BODY = 4
_PATIENCE_SECONDS = 60


class BodyBudget:
    """The bytes that this process has set aside for large bodies."""

    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self._held: Counter[str] = Counter()
        self._freed = asyncio.Event()
        self._uncollected_bytes = 0

    async def take(self, owner: str, size_bytes: int) -> None:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while (
                    self._held.total() + size_bytes > _BODIES * self.max_body_bytes
                    or self._held[owner] + size_bytes > _BODIES_PER_OWNER * self.max_body_bytes
                ):
                    await self._freed.wait()
        except TimeoutError:
            message = "Too many large requests are being read. Send fewer at once."
            raise TooMany(message, code="too_many_uploads", retry_seconds=5) from None
        self._held[owner] += size_bytes

    def give_back(self, owner: str, size_bytes: int, used_bytes: int) -> None:
        # A refused body is left in a cycle with its error's traceback, and the collector counts objects, not
        # bytes: twelve refusals of 96 MB held on to 1.1 GB.
        self._uncollected_bytes += used_bytes
        if self._uncollected_bytes >= self.max_body_bytes:
            self._uncollected_bytes = 0
            gc.collect()
        self._held -= Counter({owner: size_bytes})
        self._freed.set()
        self._freed.clear()


def allow_streaming(scope: Scope, most_bytes: int) -> None:
    """Give a route that holds only a little of its body at a time a limit of its own."""
    scope["state"]["most_streamed_bytes"] = most_bytes


class RequestBody:
    """One request's body. A large one stays in the network's buffers until there is room for all of it."""

    def __init__(self, scope: Scope, receive: Receive, room: BodyBudget) -> None:
        self._scope = scope
        self._receive = receive
        self._room = room
        self._declared_bytes = int(Headers(scope=scope).get("content-length", 0))  # 0 if it is chunked
        self._received_bytes = 0
        self._complete = False
        self._held: tuple[str, int] | None = None

    async def receive(self) -> Message:
        if self._complete:  # the route listens for a hang-up, so it has submitted the job and only waits
            self.release()
            return await self._receive()
        if self._size_bytes() <= _SMALL_BYTES:
            message = await self._receive()
        else:
            message = await self._receive_large()
        self._received_bytes += len(message.get("body", b""))
        self._complete = not message.get("more_body")
        self._size_bytes()
        return message

    def release(self) -> None:
        if self._held:
            self._room.give_back(*self._held, self._received_bytes)
            self._held = None

    async def _receive_large(self) -> Message:
        if not self._held:
            owner = self._scope["state"].get("owner", "")  # `authenticate` notes it
            wanted = owner, self._declared_bytes or self._room.max_body_bytes
            if self._most_streamed_bytes:
                wanted = owner, self._room.max_body_bytes // _STREAMS_PER_BODY
            await self._room.take(*wanted)
            self._held = wanted
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await self._receive()
        except TimeoutError:
            raise Stalled(f"Nothing more of the body came for {_PATIENCE_SECONDS} s.") from None

    @property
    def _most_streamed_bytes(self) -> int:
        return int(self._scope.get("state", {}).get("most_streamed_bytes", 0))

    def _size_bytes(self) -> int:
        """The body's size, as far as it is known. Raises TooLarge."""
        size_bytes = max(self._declared_bytes, self._received_bytes)
        limit = self._most_streamed_bytes or self._room.max_body_bytes
        if size_bytes > limit:
            raise TooLarge(f"The body is over {limit:,} bytes, the most that one may have.")
        return size_bytes
