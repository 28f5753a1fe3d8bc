"""Shows a job's text and audio to those who follow it, while they are still being made."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Protocol

from inkmill.infra.errors import Unavailable
from inkmill.infra.outages import persist, wait_for
from inkmill.infra.queue.job import Job
from inkmill.infra.queue.leases import Leases

_TEXT_SECONDS = 0.1
_LISTENER_SECONDS = 0.1  # between the first looks for one who comes after the job was submitted
_LEAST_PAUSE_SECONDS = 0.02  # between two chunks of audio
_STALLED_PAUSE_SECONDS = 0.2
_MOST_PAUSE_SECONDS = 2
_MARGIN_SECONDS = 0.1  # for a chunk's way to its listener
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
        self._play = partial(leases.play, job, content_type)
        self._chunks = 0
        self._room_bytes = _MOST_AUDIO_BYTES

    async def add(self, chunk: bytes) -> None:
        """It never raises. Past the limit, or once Redis has missed a chunk, it does nothing."""
        self._room_bytes -= max(len(chunk), _LEAST_CHUNK_BYTES)
        if chunk and self._room_bytes >= 0:
            try:
                await self._play(self._chunks, chunk)
                self._chunks += 1
            except Unavailable:
                self._room_bytes = 0


class GrowingAudio(Protocol):
    """The `audio` of a native engine's task, if it has one: the start of the file that it is making."""

    content_type: str
    on_more: Callable[[], None]  # the device's thread calls it
    is_costly: bool  # whether `since` takes too long for the event loop

    @property
    def seconds(self) -> float:
        """For how long it plays so far."""

    def since(self, start: int) -> bytes:
        """Any thread may ask."""


@asynccontextmanager
async def playing_audio(leases: Leases, job: Job, task: object) -> AsyncIterator[asyncio.Event]:
    """Pass a native task's audio to its listeners as it grows. A task with none is left alone.

    Set the event once the audio is whole, so that its end does not wait for the file to be stored.
    """
    whole = asyncio.Event()
    audio: GrowingAudio | None = getattr(task, "audio", None)
    if audio is None:
        yield whole
        return
    loop = asyncio.get_running_loop()
    grown = asyncio.Event()
    live = LiveAudio(leases, job, audio.content_type)

    def on_more() -> None:
        if not grown.is_set() and not loop.is_closed():
            loop.call_soon_threadsafe(grown.set)

    async def follow() -> None:
        await _until_listened(leases, job)
        played = 0
        played_seconds = 0.0
        runs_dry_at = 0.0
        while await grown.wait():
            grown.clear()
            seconds = audio.seconds
            chunk = await asyncio.to_thread(audio.since, played) if audio.is_costly else audio.since(played)
            if not chunk:
                continue
            played += len(chunk)
            now = loop.time()
            has_stalled = 0 < runs_dry_at < now
            runs_dry_at = max(runs_dry_at, now) + seconds - played_seconds
            played_seconds = seconds
            await live.add(chunk)
            # A chunk costs much the same whatever its size, so the next waits for half of what the listener
            # can spare. One who has stalled is better served by a larger chunk than by more stalls.
            spare = runs_dry_at - loop.time() - _MARGIN_SECONDS
            least = _STALLED_PAUSE_SECONDS if has_stalled else _LEAST_PAUSE_SECONDS
            await wait_for(whole, min(max(spare / 2, least), _MOST_PAUSE_SECONDS))

    audio.on_more = on_more
    following = asyncio.create_task(follow())
    try:
        yield whole
    finally:
        following.cancel()


async def _until_listened(leases: Leases, job: Job) -> None:
    """Audio that has not been taken from its task can still be made again, if the model runs away."""
    pause = _LISTENER_SECONDS
    while True:
        with suppress(Unavailable):
            if await leases.has_listener(job):
                return
        await asyncio.sleep(pause)
        pause = min(1.25 * pause, 1)  # Hundreds of jobs may be asking.
