"""One model's backend on a shared device. Its runner has no thread, and takes a step when it is told to."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from inkmill.infra.errors import Unavailable
from inkmill.infra.queue.job import Job, Priority
from inkmill.infra.queue.leases import Leases, Progress
from inkmill.pipeline.errors import DeviceFault
from inkmill.worker.native.backend import NativeBackend, NativeWork
from inkmill.worker.native.runner import Runner
from inkmill.worker.native.ticket import Ticket
from inkmill.worker.shared.card import Card

_REPORT_SECONDS = 2


class SharedBackend(NativeBackend):
    def __init__(self, card: Card, model: str, leases: Leases, hang_seconds: float) -> None:
        super().__init__(card.seats[model].engine, leases, hang_seconds)
        self.runner = card.runners[model] = SeatedRunner(card, model, leases)
        self._card = card
        self._model = model

    def room(self, unfinished: int, waiting: Sequence[Priority]) -> list[Priority]:
        """A job that another model's jobs outrank stays queued, and so takes none of its key's slots."""
        room = super().room(unfinished, waiting)
        return [priority for priority in room if not self._card.outranks(self._model, priority)]


class SeatedRunner(Runner):
    """The event loop calls `start` and `submit`, and the card's thread calls the rest."""

    def __init__(self, card: Card, model: str, leases: Leases) -> None:
        super().__init__(card.seats[model].engine)
        self._card = card
        self._model = model
        self._leases = leases
        self._on_change = lambda: None

    async def start(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change

    def submit(self, ticket: Ticket) -> None:
        if self.fault:
            raise self.fault
        self._card.submit(self._model, ticket)

    def take(self, ticket: Ticket) -> None:
        if ticket.alone and isinstance(ticket, NativeWork):
            self._report_begun(ticket.job)
        self._tickets += (ticket,)

    def give_up(self, ticket: Ticket) -> None:
        """Undo `take`, for a ticket that has not begun."""
        self._tickets = tuple(other for other in self._tickets if other is not ticket)

    def advance(self) -> list[str]:
        """Take one step, and give the owners of its samples."""
        return [ticket.owner for ticket, _ in self._advance()]

    def switching(self, seconds: float) -> AbstractContextManager[None]:
        return self._watched(seconds / self._engine.pace)

    def look_for_work(self) -> None:
        self._notify(self._on_change)

    def dismiss(self, ticket: Ticket) -> None:
        self._remove(ticket)

    def abandon(self, fault: DeviceFault, waiting: Sequence[Ticket]) -> None:
        self._tickets += tuple(waiting)
        self._abandon(fault)

    def _report_begun(self, job: Job) -> None:
        """A job that was in a crash may kill the worker at once, and that must cost it an attempt."""
        report = self._leases.renew([Progress(job.id, job.token, True, job.step, job.cost, 0)])
        with suppress(Unavailable, TimeoutError):
            asyncio.run_coroutine_threadsafe(report, self._loop).result(_REPORT_SECONDS)
