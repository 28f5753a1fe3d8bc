"""Passes the audio of a native worker's tasks to their listeners while it grows."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from inkmill.infra.errors import Unavailable
from inkmill.infra.queue.job import Job
from inkmill.infra.queue.leases import Leases
from inkmill.worker.live import LiveAudio, play
from inkmill.worker.native.pacing import Pacing

_LISTENER_SECONDS = 0.1  # between the first looks for one who comes after the job was submitted
_LOOK_SECONDS = 0.05  # between looks for chunks that are due, while the device takes no step
_MOST_FIRST_SECONDS = 1  # of audio that a first chunk waits for
_MOST_AT_ONCE = 32  # Redis does nothing else while it takes them.


class GrowingAudio(Protocol):
    """The `audio` of a native engine's task, if it has one: the start of the file that it is making."""

    content_type: str
    is_costly: bool  # whether `since` takes too long for the event loop

    @property
    def seconds(self) -> float:
        """For how long it plays so far."""

    def since(self, start: int) -> bytes:
        """Any thread may ask."""


@dataclass(eq=False)
class _Stream:
    audio: GrowingAudio
    live: LiveAudio
    pacing: Pacing = field(default_factory=Pacing)
    is_sending: bool = False
    sent_bytes: int = 0

    def is_ready(self, first_seconds: float) -> bool:
        seconds = self.audio.seconds
        if self.is_sending or seconds == self.pacing.sent_seconds:
            return False
        return self.sent_bytes > 0 or seconds >= first_seconds


class Player:
    """The chunks that are due after a step share a call to Redis, so that a crowd costs little."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._streams: set[_Stream] = set()  # those that have a listener
        self._sending: set[asyncio.Task[None]] = set()
        self._next_look: asyncio.TimerHandle | None = None
        self._call_seconds = 0.0  # what about the last five calls to Redis took

    @contextmanager
    def playing(self, job: Job, task: object) -> Iterator[None]:
        """A task with no audio is left alone."""
        audio: GrowingAudio | None = getattr(task, "audio", None)
        if audio is None:
            yield
            return
        stream = _Stream(audio, LiveAudio(self._leases, job, audio.content_type))
        joining = asyncio.create_task(self._join(job, stream))
        try:
            yield
        finally:
            joining.cancel()
            self._streams.discard(stream)

    def send_due(self) -> None:
        """Call it after each step."""
        now = time.monotonic()
        # Where calls are slow, a first chunk that is too short would run out before the second had come.
        first_seconds = min(3 * self._call_seconds, _MOST_FIRST_SECONDS)
        due = [each for each in self._streams if each.pacing.due_at <= now and each.is_ready(first_seconds)]
        cheap = [each for each in due if not each.audio.is_costly]
        groups = [cheap[start : start + _MOST_AT_ONCE] for start in range(0, len(cheap), _MOST_AT_ONCE)]
        groups += [[each] for each in due if each.audio.is_costly]
        for stream in due:
            stream.is_sending = True
        for group in groups:
            sending = asyncio.create_task(self._send(group))
            self._sending.add(sending)
            sending.add_done_callback(self._sending.discard)
        if self._next_look:
            self._next_look.cancel()
        if self._streams:
            self._next_look = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self.send_due)

    async def _join(self, job: Job, stream: _Stream) -> None:
        """Audio that has not been taken from its task can still be made again, if the model runs away."""
        pause = _LISTENER_SECONDS
        while True:
            with suppress(Unavailable):
                if await self._leases.has_listener(job):
                    break
            await asyncio.sleep(pause)
            pause = min(1.25 * pause, 1)  # Hundreds of jobs may be asking.
        self._streams.add(stream)
        if len(self._streams) == 1:
            self.send_due()

    async def _send(self, streams: Sequence[_Stream]) -> None:
        more = {each.live: await self._take(each) for each in streams}
        began = time.monotonic()
        await play(self._leases, more)
        self._call_seconds += (time.monotonic() - began - self._call_seconds) / 5
        for stream in streams:  # After a fault they stay silent, and their listeners get the stored file.
            stream.is_sending = False

    async def _take(self, stream: _Stream) -> bytes:
        audio = stream.audio
        seconds = audio.seconds
        if audio.is_costly:
            data = await asyncio.to_thread(audio.since, stream.sent_bytes)
        else:
            data = audio.since(stream.sent_bytes)
        if data:
            stream.sent_bytes += len(data)
            stream.pacing.note_chunk(time.monotonic(), seconds, len(self._streams))
        return data
