"""Which of a worker's jobs take turns, and when each will end. Plain Python: no device, no Redis, no clock.

A worker runs its jobs in order of arrival: these are the hosts. A job that would otherwise wait longer than
it runs becomes a guest, and its owner then gets as much of the device as the hosts have together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_SHORTER_PER_GUEST = 4  # Each further owner's job must be so much shorter, which keeps their number small.


@dataclass(frozen=True)
class Remainder:
    """What is left of one job."""

    cost_left: float
    steps: int  # the steps that its slowest output has left
    begun: bool
    urgent: bool
    step_cost: float = 0  # `cost_left` also has the decoding, which comes after the last step.
    owner: str = ""
    guest: bool = False  # It takes turns with the others.


def guest_cost_limit(ahead: Sequence[Remainder], owner: str | None = None) -> float:
    """The cost below which a job of `owner`, or of a newcomer, becomes a guest of the jobs `ahead`."""
    hosts = [job for job in ahead if not job.guest]
    if any(job.owner == owner for job in hosts):
        return 0  # One owner's jobs keep their order.
    other_guests = {job.owner for job in ahead if job.guest} - {owner}
    return float(sum(job.cost_left for job in hosts) / _SHORTER_PER_GUEST ** len(other_guests))


def costs_ahead(jobs: Sequence[Remainder]) -> list[float]:
    """The other work that comes before each job's end. `jobs` are in order of arrival."""
    ahead = [0.0] * len(jobs)
    done = 0.0
    for urgent in (True, False):
        parties: dict[str | None, list[int]] = {}
        for index, job in enumerate(jobs):
            if job.urgent == urgent:
                parties.setdefault(job.owner if job.guest else None, []).append(index)
        totals = {
            party: sum(jobs[index].cost_left for index in members) for party, members in parties.items()
        }
        for party, members in parties.items():
            for index, within in _ahead_within_party(jobs, members).items():
                own = within + jobs[index].cost_left
                others = sum(min(own, total) for other, total in totals.items() if other != party)
                ahead[index] = done + within + others
        done += sum(totals.values())
    return ahead


def _ahead_within_party(jobs: Sequence[Remainder], members: Sequence[int]) -> dict[int, float]:
    """The cost ahead of each of `members`. Those that have begun step together, and the rest follow."""
    stepping = sorted((index for index in members if jobs[index].begun), key=lambda index: jobs[index].steps)
    step_cost = sum(jobs[index].step_cost for index in stepping)
    ahead = {}
    done = 0.0
    for index in [*stepping, *(index for index in members if not jobs[index].begun)]:
        job = jobs[index]
        ahead[index] = done
        if job.begun:  # Each of its steps is shared with the jobs that have more steps left.
            step_cost -= job.step_cost
            ahead[index] += job.steps * step_cost
        done += job.cost_left
    return ahead
