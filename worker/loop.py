"""A warm worker at work: claim jobs, keep their leases, watch its backend, and at the end hand all back."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from inkmill.infra.errors import Unavailable
from inkmill.infra.outages import repeat, wait_for
from inkmill.infra.queue.fleet import WorkerState
from inkmill.infra.queue.job import Priority
from inkmill.infra.queue.leases import GuestRoom, Progress, Standing
from inkmill.worker.attempt import Attempt, Services
from inkmill.worker.guests import Remainder, costs_ahead, guest_cost_limit

log = logging.getLogger(__name__)

_MOST_UPLOADING = 8  # With the store away, a worker stops at this many jobs, and leaves the rest to others.
_MOST_WAITING = 2  # With more jobs that have not begun, a worker is short of memory, and takes no guest.
_MOST_CLAIMS = 32  # in one trip to Redis
_CLAIM_PAUSE_SECONDS = 5e-5  # for each job held: in a crowd, less than a step, at whose end new streams join
_RENEWALS_PER_SECOND = 500  # of jobs that nobody watches, as long as each has one in every beat
_HAND_BACK_SECONDS = 1.5  # the end of the grace period, kept for giving jobs back and exiting


class WorkLoop:
    """Holds a worker's attempts, and claims another whenever its backend has room."""

    def __init__(self, services: Services) -> None:
        self.backend = services.backend
        self._services = services
        self._leases = services.leases
        self._settings = services.settings
        self._attempts: dict[Attempt, asyncio.Task[None]] = {}  # in the order that they were claimed
        self._claim_now = asyncio.Event()
        self._renew_now = asyncio.Event()
        self._claiming = asyncio.Lock()
        self._found_empty: set[Priority] = set()  # no use asking for these again until there is news
        self._found_no_guest = False
        self._draining = False
        self._cannot_renew = False

    @property
    def jobs(self) -> int:
        return len(self._attempts)

    @property
    def state(self) -> WorkerState:
        if self.backend.hung:
            return WorkerState.HUNG
        if self._draining:
            return WorkerState.DRAINING
        if not self.backend.ready:
            return WorkerState.LOADING
        return WorkerState.BUSY if self._attempts else WorkerState.IDLE

    async def start(self) -> None:
        """Return once the backend can take jobs."""
        await self.backend.start(self._on_change)

    def hear(self, news: str | None) -> None:
        """Take a message from Redis. With None, some may have been missed."""
        if news in ("queued", None):
            self._claim_now.set()
        if news in ("watched", None):
            self._renew_now.set()
        for attempt in self._attempts:
            if attempt.job.id == news:
                attempt.hear(Standing.LOST)

    async def work(self, stop: asyncio.Event) -> bool:
        """Work until `stop` is set or something breaks. Returns whether all is still sound."""
        beat = self._settings.beat_seconds
        chores = [
            asyncio.create_task(repeat(self._claim, 1, self._claim_now)),
            asyncio.create_task(repeat(self._renew, beat, self._renew_now)),
        ]
        while not (stop.is_set() or self._broken or self._cannot_renew):
            await wait_for(stop, beat / 4)
        await self._drain()
        for chore in chores:
            chore.cancel()
        if self._broken:
            reason = self.backend.fault or f"An operation took over {self._settings.hang_seconds:g} s."
            log.error("The device failed, so this worker exits", extra={"cause": str(reason)[:300]})
        elif self._cannot_renew:
            log.error("The leases cannot be renewed, so this worker exits")
        return not (self._broken or self._cannot_renew)

    @property
    def _broken(self) -> bool:
        return self.backend.fault is not None or self.state is WorkerState.HUNG

    def _on_change(self) -> None:
        self._renew_now.set()
        if len(self._found_empty) == len(Priority):
            return
        room, guest = self._room(for_guest=not self._found_no_guest)
        if guest or not self._found_empty.issuperset(room):
            self._claim_now.set()

    def _room(self, for_guest: bool = True) -> tuple[list[Priority], GuestRoom | None]:
        """The priorities that this worker may claim now, and what it may claim beyond those as a guest."""
        held = [attempt for attempt in self._attempts if attempt.standing is not Standing.LOST]
        uploading = sum(attempt.computed for attempt in held)
        if (
            self._draining
            or self._broken
            or self._cannot_renew
            or any(attempt.job.alone for attempt in held)
            or uploading >= max(_MOST_UPLOADING, self.backend.streams // 2)
        ):
            return [], None
        waiting = [attempt.job.priority for attempt in held if not attempt.begun]
        room = self.backend.room(len(held) - uploading, waiting)
        if len(room) == len(Priority) or not (for_guest and self.backend.takes_guests):
            return room, None
        return room, _guest_room([attempt for attempt in held if not attempt.computed])

    async def _claim(self) -> None:
        async with self._claiming:
            count = 1
            while True:
                room, guest = self._room()
                if not (room or guest or self._leases.claim_in_doubt):
                    break
                # Streams arrive faster than single trips could fetch them.
                count = min(2 * count, _MOST_CLAIMS, self.backend.streams - self.jobs)
                if count < 1 or len(room) < len(Priority) or not self._attempts:
                    count = 1
                if not await self._claim_some(count, room, guest):
                    break
            self._found_empty = set(room)
            self._found_no_guest = guest is not None
        self._on_change()
        # Each look for room goes through every job, and each of them asks for one as it comes and goes.
        await asyncio.sleep(self.jobs * _CLAIM_PAUSE_SECONDS)

    async def _claim_some(self, count: int, room: Sequence[Priority], guest: GuestRoom | None) -> bool:
        """Returns whether there were that many."""

        async def claim() -> bool:
            job = await self._leases.claim(room, empty=empty, guest=guest, crowded=self.backend.streams > 0)
            if job:
                attempt = Attempt(job, self._services)
                self._attempts[attempt] = asyncio.create_task(self._see_through(attempt))
            return job is not None

        empty = not self._attempts
        outcomes = await asyncio.gather(*(claim() for _ in range(count)), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return all(outcomes)

    async def _see_through(self, attempt: Attempt) -> None:
        try:
            await attempt.run()
        finally:
            del self._attempts[attempt]
            self._claim_now.set()

    async def _renew(self) -> None:
        if not (attempts := list(self._attempts)):
            return
        try:
            standings = await self._renew_due(attempts)
        except Unavailable:
            raise
        except Exception:  # Each job that it went on to claim would lapse, and be charged for a crash.
            self._cannot_renew = True
            raise
        # Every step asks for a renewal, and each renewal writes to Redis's disk, so limit their rate.
        watched = Standing.WATCHED in standings or Standing.PREVIEWED in standings
        pause = max(0.05 if watched else 0.2, min(len(attempts) / 1000, 0.4))
        await asyncio.sleep(min(pause, self._settings.beat_seconds / 2))

    async def _renew_due(self, attempts: Sequence[Attempt]) -> list[Standing]:
        """Of a few jobs, all are due. In a crowd, those that just go on take turns."""
        now = time.monotonic()
        stale = now - min(len(attempts) / _RENEWALS_PER_SECOND, self._settings.beat_seconds)
        remainders = [attempt.remainder for attempt in attempts]
        due: dict[Attempt, Progress] = {}
        other_cost = 0.0
        for attempt, remainder, ahead in zip(attempts, remainders, costs_ahead(remainders), strict=True):
            if attempt.renewed_at <= stale or attempt.standing is not Standing.HELD:
                due[attempt] = attempt.progress(ahead)
            else:
                other_cost += remainder.cost_left
        standings = await self._leases.renew(list(due.values()), other_cost)
        for (attempt, progress), standing in zip(due.items(), standings, strict=True):
            attempt.hear(standing)
            if progress.begun:
                attempt.renewed_at = now
        return standings

    async def _drain(self) -> None:
        self._draining = True
        self._claim_now.set()  # A claim whose reply was lost may hold a job that must be given back.
        grace = self._settings.grace_seconds
        reserve = min(_HAND_BACK_SECONDS, grace / 3)
        end = time.monotonic() + grace - reserve
        log.info("Draining", extra={"jobs": self.jobs})
        while self._attempts or self._claiming.locked() or self._leases.claim_in_doubt:
            seconds_left = end - time.monotonic()
            if seconds_left <= 0 or self.state is WorkerState.HUNG or self._cannot_renew:
                break
            for attempt in self._attempts:
                if not attempt.may_deliver_within(seconds_left):
                    attempt.wind_up()
            await asyncio.sleep(0.02)
        with suppress(TimeoutError):  # with Redis away, their leases lapse instead
            async with asyncio.timeout(_HAND_BACK_SECONDS if self._broken else max(reserve / 2, 0.2)):
                await self._hand_back(list(self._attempts))

    async def _hand_back(self, attempts: Iterable[Attempt]) -> None:
        for attempt in reversed(list(attempts)):  # each goes to the front of its queue
            if running := self._attempts.get(attempt):
                running.cancel()
                attempt.wind_up()
                await (attempt.crash() if self._broken else attempt.release())


def _guest_room(attempts: Sequence[Attempt]) -> GuestRoom | None:
    """Room for one more job that is short enough to take turns with these unfinished ones."""
    if not attempts:
        return None
    highest = next(
        priority for priority in Priority if any(each.job.priority is priority for each in attempts)
    )
    rivals = [each for each in attempts if each.urgent == (highest is Priority.HIGH)]
    waiting = sum(not each.begun for each in rivals)
    if waiting > _MOST_WAITING:
        return None
    return GuestRoom(
        priorities=[priority for priority in Priority if not highest.outranks(priority)],
        cost_below=guest_cost_limit(_with_likely_guests([each.remainder for each in rivals])),
        other_than=list({each.job.owner for each in attempts}),
    )


def _with_likely_guests(jobs: Sequence[Remainder]) -> list[Remainder]:
    """Mark the jobs that will become guests. The device's thread has yet to see those being prepared."""
    marked: list[Remainder] = []
    for job in jobs:
        is_short = not job.begun and job.cost_left < guest_cost_limit(marked, job.owner)
        marked.append(replace(job, guest=True) if is_short else job)
    return marked
