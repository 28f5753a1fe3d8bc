"""The limits that the queue holds an owner to."""

from inkmill.infra.errors import TooMany
from inkmill.infra.queue.job import Priority, Record

OPERATOR = "operator"  # owns the jobs of --api-key, and those of an open server


class Quota(Record):
    """`None` is no limit."""

    max_waiting: int | None = None
    per_minute: int | None = None
    max_priority: Priority = Priority.HIGH
    max_running: int | None = None
    monthly_gpu_seconds: float | None = None
    max_stored_bytes: int | None = None


def storage_refusal(outcome: str, limit: int) -> TooMany:
    """The error for an outcome of `lua/_storage.lua`."""
    message = f"This key may store {limit:,} bytes (max_stored_bytes). Delete some of its files or jobs."
    if outcome == "records_full":
        message = (
            f"The records of this key's canceled and failed jobs, groups and files have reached {limit:,} "
            "bytes. Delete some, or ask the operator to raise max_stored_bytes."
        )
    refusal = TooMany(message, code="quota_exceeded")
    refusal.headers["x-should-retry"] = "false"
    return refusal
