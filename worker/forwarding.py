"""Makes outputs by sending each job, several at a time, to an upstream server."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NoReturn

from inkmill.infra.outages import wait_for
from inkmill.infra.queue.job import Job, Priority
from inkmill.infra.queue.leases import Leases
from inkmill.infra.settings import Settings
from inkmill.pipeline.engine import Artifact, Provenance
from inkmill.pipeline.errors import UpstreamFault
from inkmill.pipeline.forwarded.model import Errand, ForwardedModel
from inkmill.pipeline.forwarded.upstream import Upstream
from inkmill.pipeline.validation import validate
from inkmill.worker.guests import Remainder
from inkmill.worker.live import LiveAudio

log = logging.getLogger(__name__)

_LONGEST_PAUSE_BEATS = 32
_PACE_MEMORY = 0.8
_LEAST_SHARE_LEFT = 0.05  # of a call that has outlasted its estimate


class ForwardingBackend:
    """Sends jobs to an upstream server, and pauses while that is away or failing."""

    streams = 0  # The upstream does its own batching.
    takes_guests = False  # It cannot interrupt a call.
    hung = False  # every call has a timeout
    fault = None  # it outlasts its upstream

    def __init__(self, model: ForwardedModel[Any], leases: Leases, settings: Settings) -> None:
        key = settings.upstream_api_key
        self.upstream = Upstream(
            settings.upstream or "",
            model.source,
            api_key=key.get_secret_value() if key else None,
            timeout_seconds=settings.upstream_timeout_seconds,
            max_reply_bytes=settings.upstream_max_bytes,
        )
        self.model = model
        self.leases = leases
        self.provenance = Provenance(settings.revision, "upstream", "unknown", "unknown")
        self.pace = 1.0
        self.ready = False
        self._settings = settings
        self._calls: set[ForwardedWork] = set()
        self._shared_at = time.monotonic()
        self._pause_beats = 1  # doubles until a call succeeds
        self._paused = False
        self._look_now = asyncio.Event()
        self._found = asyncio.Event()

    async def start(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._watching = asyncio.create_task(self._watch())
        await self._found.wait()

    def room(self, unfinished: int, waiting: Sequence[Priority]) -> list[Priority]:
        calls = unfinished + self.upstream.lingering
        free = self.ready and not self._paused and calls < self._settings.upstream_jobs
        return list(Priority) if free else []

    def prepare(self, job: Job, files: Sequence[bytes], indexes: Sequence[int]) -> "ForwardedWork":
        request = validate(self.model.request_type, job.order.input, under="input")
        return ForwardedWork(self, job, request, self.model.prepare(files), indexes)

    def share_time(self) -> None:
        """Split the time that has passed among the calls in flight, so that no second is counted twice."""
        now = time.monotonic()
        for work in self._calls:
            work.seconds += (now - self._shared_at) / len(self._calls)
            work.largest_batch = max(work.largest_batch, len(self._calls))
        self._shared_at = now

    @contextmanager
    def calling(self, work: "ForwardedWork", cost: float) -> Iterator[None]:
        self.share_time()
        self._calls.add(work)
        before = work.seconds
        self._on_change()
        try:
            yield
        except UpstreamFault:
            self._paused = True
            self._look_now.set()
            raise
        else:
            self.share_time()
            self._pause_beats = 1
            self.pace += (1 - _PACE_MEMORY) * ((work.seconds - before) / max(cost, 1e-9) - self.pace)
        finally:
            self.share_time()
            self._calls.remove(work)

    async def _watch(self) -> NoReturn:
        """After a fault, claim nothing for a while, or a sick upstream would use up every job's attempts."""
        beat, told = self._settings.beat_seconds, None
        while True:
            if self._paused:
                await asyncio.sleep(beat * self._pause_beats)
                self._pause_beats = min(2 * self._pause_beats, _LONGEST_PAUSE_BEATS)
            self._look_now.clear()
            obstacle = await self.upstream.obstacle()
            if obstacle and obstacle != told:
                log.warning("Waiting for the upstream", extra={"cause": obstacle})
            told, self.ready, self._paused = obstacle, obstacle is None, self._look_now.is_set()
            if self.ready:
                self._found.set()
            self._on_change()
            await wait_for(self._look_now, 2 * beat)


class ForwardedWork:
    """One call for each output, in turn, so that output i has `seed + i` and is kept once it is made."""

    lora_digests: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self,
        backend: ForwardingBackend,
        job: Job,
        request: Any,
        files: Sequence[bytes],
        indexes: Sequence[int],
    ) -> None:
        self.begun = False
        self.writes = True
        self.seconds = 0.0
        self.largest_batch = 0
        self._backend = backend
        self._job = job
        self._request = request
        self._files = files
        self._indexes = indexes
        self._made = 0
        self._written: list[str] = []
        self._audio: LiveAudio | None = None
        self._call: asyncio.Task[Artifact] | None = None
        self._canceled = False

    @property
    def computed(self) -> bool:
        return self._made == len(self._indexes)

    @property
    def text(self) -> str:
        return "".join(self._written)

    @property
    def steps_done(self) -> int:
        return self._made * self._job.order.steps

    @property
    def cost(self) -> float:
        return self._job.cost * len(self._indexes) / self._job.order.outputs

    @property
    def remainder(self) -> Remainder:
        """An upstream reports no steps, so all that is left counts as one."""
        unmade = self.cost * (1 - self._made / len(self._indexes))
        by_the_clock = self.cost - self.gpu_seconds / self._backend.pace
        cost_left = min(unmade, max(by_the_clock, _LEAST_SHARE_LEFT * unmade))
        urgent = self._job.priority is Priority.HIGH
        return Remainder(cost_left, int(not self.computed), self.begun, urgent, cost_left, self._job.owner)

    @property
    def gpu_seconds(self) -> float:
        self._backend.share_time()
        return self.seconds

    @property
    def timings(self) -> Mapping[str, float]:
        return {}  # An upstream does not say.

    def may_deliver_within(self, seconds: float) -> bool:
        return True  # there is no telling how far the upstream has come

    async def artifacts(self, previews_wanted: asyncio.Event) -> AsyncGenerator[tuple[int, Artifact], None]:
        for index in self._indexes:
            if self._canceled:
                return
            self._call = asyncio.create_task(self._make(index))
            try:
                await asyncio.wait([self._call])
            finally:
                self._call.cancel()
            if not self._call.cancelled():
                yield index, self._call.result()

    def cancel(self) -> None:
        """Closing the connection is how the upstream is told."""
        self._canceled = True
        if self._call:
            self._call.cancel()

    async def _make(self, index: int) -> Artifact:
        async def play(content_type: str, chunk: bytes) -> None:
            if index == 0:
                self._audio = self._audio or LiveAudio(self._backend.leases, self._job, content_type)
                await self._audio.add(chunk)

        seed = (getattr(self._request, "seed", None) or 0) + index
        write = self._written.append if index == 0 else lambda _: None  # a job has one stream of text
        errand = Errand(self._backend.upstream, self._files, seed, self._job.model, write, play)
        self.begun = True
        with self._backend.calling(self, self.cost / len(self._indexes)):
            artifact = await self._backend.model.make(self._request, errand)
        self._made += 1
        return artifact
