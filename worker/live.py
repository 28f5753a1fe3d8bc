"""Shows a job's text and audio to those who follow it, while they are still being made."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from inkmill.infra.errors import Unavailable
from inkmill.infra.outages import persist
from inkmill.infra.queue.job import Job
from inkmill.infra.queue.leases import Chunk, Leases

_TEXT_SECONDS = 0.1
_MOST_CHARACTERS = 200_000
_MOST_AUDIO_BYTES = 16_000_000  # five minutes of 24 kHz PCM
_LEAST_CHUNK_BYTES = 256  # what a smaller chunk counts as, so that their number is bounded too


@asynccontextmanager
async def showing_text(leases: Leases, job: Job, written: Callable[[], str]) -> AsyncIterator[None]:
    """Copy `written()` to the job as it grows, and once more if the block ends without an error."""
    shown = job.text

    async def show() -> None:
        nonlocal shown
        text = written()[:_MOST_CHARACTERS].encode(errors="replace").decode()
        # A retry says nothing until it has gone past, or away from, what the last attempt wrote.
        if not shown.startswith(text):
            await leases.write(job, text)
            shown = text

    async def follow() -> None:
        while True:
            await asyncio.sleep(_TEXT_SECONDS)
            with suppress(Unavailable):
                await show()

    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        following.cancel()
    await persist(show)


class LiveAudio:
    """Passes the start of one audio output to its listeners, who read the rest from the stored file.

    So that file must hold the same bytes at the same places, but for the lengths in its header.
    """

    def __init__(self, leases: Leases, job: Job, content_type: str) -> None:
        self._leases = leases
        self._job = job
        self._content_type = content_type
        self._chunks = 0
        self._room_bytes = _MOST_AUDIO_BYTES

    async def add(self, data: bytes) -> None:
        await play(self._leases, {self: data})

    def next_chunk(self, data: bytes) -> Chunk | None:
        """None if there is nothing to send, or no room for it."""
        if not data:
            return None
        self._room_bytes -= max(len(data), _LEAST_CHUNK_BYTES)
        if self._room_bytes < 0:
            return None
        self._chunks += 1
        return Chunk(self._job, self._content_type, self._chunks - 1, data)

    def stop(self) -> None:
        self._room_bytes = 0


async def play(leases: Leases, more: Mapping[LiveAudio, bytes]) -> None:
    """Add to several outputs in one call. Once Redis has missed a chunk, its output passes on no more."""
    chunks = [chunk for audio, data in more.items() if (chunk := audio.next_chunk(data))]
    try:
        await leases.play(chunks)
    except Unavailable:
        for audio in more:
            audio.stop()
