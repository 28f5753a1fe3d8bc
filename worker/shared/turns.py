"""Which jobs may go onto a shared device, and whose step is next. Plain Python: no device, Redis or clock."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from inkmill.infra.queue.job import Priority
from inkmill.worker.native.ticket import Ticket

_RANKS = {priority: rank for rank, priority in enumerate(Priority)}
_REMEMBERED_SECONDS = 2  # of others' steps, for which a key may be between two jobs
_LEAST_STEP_SECONDS = 0.05
_MARGIN_SECONDS = 0.2  # for a picture's decoding, and for a chunk's way to its listener
_LONGEST_INTERLUDE = 4  # in a picture's steps


@dataclass(frozen=True, eq=False)
class Entry:
    """A job that is ready for the device."""

    model: str
    ticket: Ticket
    since: float


class Turns:
    """Urgent jobs come first. Otherwise keys share the device's time equally, whichever models they use."""

    def __init__(self, patience_seconds: float, fit: Callable[[Sequence[Entry]], bool]) -> None:
        """`fit` says whether some jobs and their models can be on the device together."""
        self._patience_seconds = patience_seconds
        self._fit = fit
        self._spent: dict[str, float] = {}  # the seconds that each key with a job here, or lately, has had
        self._absent: dict[str, float] = {}  # for how long each of them has had none

    def next_in(
        self, waiting: Sequence[Entry], running: Sequence[Entry], in_place: Collection[str], now: float
    ) -> tuple[Entry | None, Entry | None]:
        """The job that may go in now, and the first that has to wait for room.

        Jobs of a higher priority, and then those of a model that is in place, pass the others until one of
        those has run out of patience. Only an urgent job passes it then. A key that has fallen behind by half
        of that patience gets its model sooner, or a key would get a share for each model that it uses.
        """

        def is_overdue(entry: Entry) -> bool:
            return now - entry.since >= self._patience_seconds

        def place(entry: Entry) -> tuple[float, ...]:
            can_wait, spent, since = self._place(entry)
            if is_overdue(entry):
                return can_wait, 0, since
            is_away = entry.model not in in_place
            handicap = is_away * self._patience_seconds / 2
            return can_wait, 1, _RANKS[entry.ticket.priority], spent + handicap, since

        stuck: Entry | None = None
        for entry in sorted(waiting, key=place):
            if not self._go_together([*running, entry]):
                stuck = stuck or entry
            elif not stuck:
                return entry, None
            else:  # It may pass, if it would not be in the way.
                same_model = [other for other in running if other.model == entry.model]
                if self._go_together([stuck, *same_model, entry]):
                    return entry, stuck
        return None, stuck

    def next_step(self, running: Sequence[Entry]) -> str:
        """The model that is due."""
        return min(running, key=self._place).model

    def charge(self, owners: Sequence[str], seconds: float, present: Iterable[Entry]) -> None:
        """Count a step. A key that has just come starts level with the one that has had least."""
        least = min(self._spent.values(), default=0)
        spent = {each.ticket.owner: self._spent.get(each.ticket.owner, least) for each in present}
        # A key that runs one job at a time is absent after each. It keeps as much lag as a switch needs.
        floor = min(spent.values(), default=0) - self._patience_seconds / 2
        absent = {owner: self._absent.get(owner, 0) for owner in self._spent.keys() - spent}
        self._absent = {owner: away + seconds for owner, away in absent.items() if away < _REMEMBERED_SECONDS}
        self._spent = spent | {owner: max(self._spent[owner], floor) for owner in self._absent}
        for owner in owners:
            if owner in self._spent:
                self._spent[owner] += seconds / len(owners)

    def _go_together(self, entries: Sequence[Entry]) -> bool:
        """One model's jobs are left to its own runner."""
        if len({entry.model for entry in entries}) == 1:
            return True
        return not any(entry.ticket.alone for entry in entries) and self._fit(entries)

    def _place(self, entry: Entry) -> tuple[bool, float, float]:
        spent = self._spent.get(entry.ticket.owner)
        if spent is None:
            spent = min(self._spent.values(), default=0)
        return not entry.ticket.urgent, spent, entry.since


class Interlude:
    """The time that speech gets after one of a picture's steps."""

    def __init__(self, step_seconds: float = 0.0) -> None:
        self._step_seconds = max(step_seconds, _LEAST_STEP_SECONDS)
        self._seconds: float | None = None

    def charge(self, seconds: float) -> None:
        """The first frame is free, since it has also waited for the end of the picture's step."""
        self._seconds = 0 if self._seconds is None else self._seconds + seconds

    def goes_on(self, lead_seconds: float) -> bool:
        """It lasts as long as the step, and longer while a listener would run dry during the next one."""
        steps = 1
        if lead_seconds < self._step_seconds + _MARGIN_SECONDS:
            steps = _LONGEST_INTERLUDE
        return (self._seconds or 0) < steps * self._step_seconds
