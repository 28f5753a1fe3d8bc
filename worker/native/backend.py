"""Makes outputs with a model that is resident on this worker's device."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from inkmill.infra.errors import Unavailable
from inkmill.infra.queue.job import Job, Preview, Priority
from inkmill.infra.queue.leases import Leases
from inkmill.pipeline.engine import Artifact, Engine, Frame, Provenance, Task
from inkmill.pipeline.errors import DeviceFault, GenerationError
from inkmill.worker.native.player import Player
from inkmill.worker.native.runner import Runner
from inkmill.worker.native.ticket import Ticket

_HANG_FACTOR = 20
_PREVIEW_SECONDS = 0.2
_MOST_WAITING_STREAMS = 64  # With more that have not begun, a worker is short of memory.


class NativeBackend:
    """Runs jobs on this worker's own device, a step at a time."""

    ready = True
    takes_guests = True

    def __init__(self, engine: Engine, leases: Leases, hang_seconds: float) -> None:
        self.runner = Runner(engine)
        self.leases = leases
        self.player = Player(leases)
        self._engine = engine
        self._hang_seconds = hang_seconds
        self._due: dict[object, float] = {}  # by when each frame that is awaited must have come
        self._fault: DeviceFault | None = None

    @property
    def provenance(self) -> Provenance:
        return self._engine.provenance

    @property
    def pace(self) -> float:
        return self._engine.pace

    @property
    def streams(self) -> int:
        return self._engine.streams

    @property
    def hung(self) -> bool:
        late = any(due < time.monotonic() for due in self._due.copy().values())
        return late or self.runner.overdue(_HANG_FACTOR, self._hang_seconds)

    @property
    def fault(self) -> Exception | None:
        return self.runner.fault or self._fault

    async def start(self, on_change: Callable[[], None]) -> None:
        def after_step() -> None:
            self.player.send_due()
            on_change()

        await self.runner.start(after_step)

    def room(self, unfinished: int, waiting: Sequence[Priority]) -> list[Priority]:
        """A worker holds one job in reserve, and one `high` job besides. Streams begin at once instead."""
        if self.streams:
            return self._room_for_streams(unfinished, waiting)
        if Priority.HIGH in waiting:
            return []
        return [Priority.HIGH] if waiting else list(Priority)

    def _room_for_streams(self, unfinished: int, waiting: Sequence[Priority]) -> list[Priority]:
        if unfinished < self.streams and len(waiting) < _MOST_WAITING_STREAMS:
            return list(Priority)
        if unfinished < 2 * self.streams and Priority.HIGH not in waiting:
            return [Priority.HIGH]
        return []

    def prepare(self, job: Job, files: Sequence[bytes], indexes: Sequence[int]) -> "NativeWork":
        return NativeWork(
            self, job, self._engine.prepare(job.order.input, files, owner=job.owner, indexes=indexes)
        )

    def collect(self, frame: Frame, cost: float) -> Artifact:
        """Wait for a frame and encode it. A GPU lags the host, so a hang or fault may show only here."""
        wait = object()
        self._due[wait] = time.monotonic() + max(self._hang_seconds, _HANG_FACTOR * cost * self.pace)
        try:
            return frame.encode()
        except DeviceFault as fault:
            self._fault = fault
            raise
        finally:
            del self._due[wait]


class NativeWork(Ticket):
    """A ticket that also knows its job, so that it can deliver files and show previews."""

    def __init__(self, backend: NativeBackend, job: Job, task: Task) -> None:
        super().__init__(task, owner=job.owner, priority=job.priority, alone=job.alone)
        self._backend = backend
        self.job = job
        self.writes = self.writing

    def may_deliver_within(self, seconds: float) -> bool:
        costs = ((sample.steps - sample.step) * sample.step_cost for sample in self.unfinished)
        return min(costs, default=0) * self._backend.pace <= seconds

    async def artifacts(self, previews_wanted: asyncio.Event) -> AsyncGenerator[tuple[int, Artifact], None]:
        previews = asyncio.create_task(self._show_previews(previews_wanted))
        try:
            with self._backend.player.playing(self.job, self.task):
                self._backend.runner.submit(self)
                async for index, frame in self.frames():
                    yield index, await asyncio.to_thread(self._backend.collect, frame, self.cost)
        finally:
            previews.cancel()
            self.cancel()

    async def _show_previews(self, wanted: asyncio.Event) -> NoReturn:
        """Ask the device for one preview at a time, so that it makes none that would not be shown."""

        async def next_frame() -> tuple[int, int, Frame]:
            self.preview = None
            self.watched = True
            while self.preview is None:  # noqa: ASYNC110 (the device's thread sets it)
                await asyncio.sleep(0.01)
            return self.preview

        while True:
            await wanted.wait()
            index, step, frame = await next_frame()
            with suppress(Unavailable, GenerationError, DeviceFault):  # the job itself will say so
                picture = await asyncio.to_thread(frame.encode)
                preview = Preview.model_validate(vars(picture) | {"index": index, "step": step})
                await self._backend.leases.show(self.job, preview)
            await asyncio.sleep(_PREVIEW_SECONDS)
