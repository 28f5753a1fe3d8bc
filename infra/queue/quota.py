"""The limits that the queue holds an owner to."""

from inkmill.infra.queue.job import Priority, Record

OPERATOR = "operator"  # owns the jobs of --api-key, and those of an open server


class Quota(Record):
    """`None` is no limit."""

    max_waiting: int | None = None
    per_minute: int | None = None
    max_priority: Priority = Priority.HIGH
    max_running: int | None = None
    monthly_gpu_seconds: float | None = None
