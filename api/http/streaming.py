"""Answers that take a while: noticing that the caller has gone, and server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing
from typing import TypeVar

import pydantic_core
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from inkmill.api.http.middleware import as_service_error

Result = TypeVar("Result")
Events = AsyncGenerator[bytes, None]

NOTHING = b""  # what a stream yields, about once a second, while it has nothing to say
UNBUFFERED = [
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the stream back
]
_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), *UNBUFFERED]
_PING_SECONDS = 10


def event(data: object, name: str | None = None) -> bytes:
    # ASCII, because some readers split lines at Unicode's other line breaks, which a prompt may hold.
    payload = pydantic_core.to_json(data, ensure_ascii=True)
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + payload + b"\n\n"


async def while_connected(receive: Receive, work: Coroutine[None, None, Result]) -> Result:
    """If the caller hangs up first, `work` is canceled and cleans up, and this raises ClientDisconnect."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, listening = asyncio.create_task(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        listening.cancel()
        await asyncio.gather(working, listening, return_exceptions=True)
    if working.cancelled():
        listening.result()  # it may have met a body that is refused
        raise ClientDisconnect
    return working.result()


class EventStream(Response):
    """Sends events, pings through silences, and turns a failure into a last `error` event."""

    media_type = "text/event-stream"

    def __init__(
        self, events: Events, status_code: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status_code=status_code)
        self._events = events
        more = [(name.lower().encode(), value.encode()) for name, value in (headers or {}).items()]
        self.raw_headers = [*_HEADERS, *more]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await while_connected(receive, self._pour(Request(scope), send))
        await send({"type": "http.response.body"})

    async def _pour(self, request: Request, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        written_at = time.monotonic()
        async with aclosing(self._events):
            try:
                async for data in self._events:
                    if data or time.monotonic() - written_at > _PING_SECONDS:
                        await write(data or b": ping\n\n")
                        written_at = time.monotonic()
            except Exception as error:
                failure = as_service_error(request, error)
                await write(event({**failure.body(), "status": failure.status}, "error"))
