"""Sends stored files a piece at a time, so that a slow client holds little of the API's memory."""

import asyncio
from collections.abc import AsyncGenerator, Mapping

from fastapi import Response
from fastapi.responses import StreamingResponse

from inkmill.infra.errors import NotFound
from inkmill.infra.queue.job import Output
from inkmill.infra.store import REVALIDATE, Store


async def open_file(store: Store, key: str) -> AsyncGenerator[bytes, None]:
    """Raises NotFound before the first piece, while an answer's status can still say so."""
    pieces = store.pieces(key)  # It closes its file when it is dropped.
    first = await asyncio.to_thread(next, pieces, b"")
    if not first and not await asyncio.to_thread(store.exists, key):
        raise NotFound("This file has expired or was erased.", code="output_expired")

    async def from_first(piece: bytes) -> AsyncGenerator[bytes, None]:
        while piece:
            yield piece
            piece = await asyncio.to_thread(next, pieces, b"")

    return from_first(first)


async def send_output(store: Store, output: Output, headers: Mapping[str, str] | None = None) -> Response:
    stated = {"Cache-Control": REVALIDATE, "Content-Length": str(output.bytes), **(headers or {})}
    pieces = await open_file(store, output.key)
    return StreamingResponse(pieces, headers=stated, media_type=output.content_type)
