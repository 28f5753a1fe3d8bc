"""Shares the device's steps equally between the hosts and each guest owner."""

from collections import defaultdict
from collections.abc import Sequence

from inkmill.worker.guests import guest_cost_limit
from inkmill.worker.native.scheduler import Batch
from inkmill.worker.native.ticket import Ticket


class TimeSlicer:
    """Orders a runner's tickets before each step, so that `next_batch` serves whoever is due."""

    def __init__(self) -> None:
        self._leads: dict[str, float] = {}  # how much more each guest owner has had than the hosts

    def order(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        """`tickets` are in order of arrival. Whoever would be least ahead after its step goes first."""
        for place, ticket in enumerate(tickets):
            if not (ticket.begun or ticket.guest or ticket.alone):
                ahead = [other for other in tickets[:place] if other.urgent == ticket.urgent]
                outranked = any(other.priority.outranks(ticket.priority) for other in ahead)
                limit = guest_cost_limit([other.remainder for other in ahead], ticket.owner)
                ticket.guest = not outranked and ticket.cost < limit
        if not any(ticket.guest for ticket in tickets):
            return list(tickets)

        after_step: dict[str | None, float] = {}
        for ticket in tickets:
            party = _party(ticket)
            lead = self._leads.get(party, 0) if party else 0
            after_step.setdefault(party, lead + _step_cost(ticket))
        return sorted(tickets, key=lambda ticket: after_step[_party(ticket)])

    def charge(self, tickets: Sequence[Ticket], batch: Batch) -> None:
        """Count the step that `batch` is about to take."""
        costs: defaultdict[str | None, float] = defaultdict(float)
        for ticket, sample in batch:
            costs[_party(ticket)] += sample.step_cost
        if all(ticket.guest for ticket in tickets):
            # With no host to compare with, the guest that has had least stands in for one.
            costs[None] = min((self._leads.get(ticket.owner, 0) for ticket in tickets), default=0)
        # A guest may fall behind by one step at most. The lead of one that has left shrinks to zero.
        floors = {ticket.owner: -_step_cost(ticket) for ticket in tickets if ticket.guest}
        leads = {
            owner: max(self._leads.get(owner, 0) + costs[owner] - costs[None], floors.get(owner, 0))
            for owner in {*self._leads, *floors}
        }
        self._leads = {owner: lead for owner, lead in leads.items() if lead}


def _party(ticket: Ticket) -> str | None:
    """A guest's owner, or None for a host."""
    return ticket.owner if ticket.guest else None


def _step_cost(ticket: Ticket) -> float:
    return next((sample.step_cost for sample in ticket.unfinished), 0)
