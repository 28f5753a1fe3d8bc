"""Decides which samples share the next step. Plain Python: no device, no Redis, no clock."""

from collections.abc import Sequence
from operator import attrgetter

from inkmill.pipeline.engine import Sample
from inkmill.worker.native.ticket import Ticket

Batch = list[tuple[Ticket, Sample]]


def driest_first(tickets: Sequence[Ticket]) -> list[Ticket]:
    """The order for streams: new ones, then those about to run dry, and last those that are far ahead."""
    return sorted(tickets, key=attrgetter("runs_dry_at"))


def next_batch(tickets: Sequence[Ticket], token_budget: int, memory_bytes: int) -> Batch:
    """Fill one step from `tickets`, which are in the order in which they are due.

    A batch grows while it stays within the budget, and always takes one sample. Nothing overtakes a ticket
    that is waiting, except those already started, which must finish to make room for it. One ticket
    at a time may be writing text, which takes no rows but a turn of its own in each step.
    """
    started = [ticket for ticket in tickets if ticket.begun]
    free_bytes = memory_bytes - sum(ticket.task.memory_bytes for ticket in started)
    batch: Batch = []
    tokens = 0
    admitting = not any(ticket.alone for ticket in started)
    has_writer = False
    for ticket in sorted(tickets, key=attrgetter("urgent"), reverse=True):
        if has_writer and ticket.writing:
            admitting = False
            continue
        if not ticket.begun:
            crowded = ticket.alone and bool(started or batch)
            admitting = admitting and not crowded and ticket.task.memory_bytes <= free_bytes
            if not admitting:
                continue
            free_bytes -= ticket.task.memory_bytes
            admitting = not ticket.alone
        for sample in ticket.unfinished:
            more = sample.tokens
            if tokens and more and tokens + more > token_budget:
                return batch
            batch.append((ticket, sample))
            tokens += more
            has_writer = has_writer or not more
    return batch
