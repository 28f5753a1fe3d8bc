"""The metrics for Prometheus. They come from Redis, except those about this process."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)

from inkmill.api.http.middleware import Answers
from inkmill.api.views import FleetView
from inkmill.infra.queue.fleet import WorkerState
from inkmill.infra.queue.job import Status

Totals = Mapping[str, Mapping[str, float]]  # by model, then by the counter's name in Redis

_BUILD = InfoMetricFamily("inkmill_build", "This process's version.", {"version": version("inkmill")})
_GAUGES = {
    "queued": ("jobs_queued", "Jobs that wait for a worker."),
    "running": ("jobs_running", "Jobs that workers hold."),
    "backlog_seconds": ("backlog_seconds", "GPU-seconds left in queued and running jobs."),
    "arriving_seconds_per_second": ("arrival_ratio", "GPU-seconds that arrive each second."),
    "desired_workers": ("desired_workers", "How many workers there should be."),
}
_HEALTH = {
    "ready": "1 if this process can write to Redis and the store, and the two are a pair.",
    "redis_memory_bytes": "The memory that Redis uses.",
    "redis_max_memory_bytes": "Redis's maxmemory, or 0 if it has none.",
    "redis_replica_missing": "1 if Redis should have a replica, and has none.",
}
_COUNTERS = {
    "submitted": ("jobs_submitted", "Jobs accepted."),
    "crashes": ("job_crashes", "Times that a job's worker died or hung."),
    "gpu_seconds": ("gpu_seconds", "Device time spent on jobs."),
    "lost_gpu_seconds": (
        "lost_gpu_seconds",
        "The part of it that went into lost attempts, and was not billed.",
    ),
}
_HISTOGRAMS = {
    "wait": ("job_wait_seconds", "From submission to the first claim."),
    "duration": ("job_duration_seconds", "From submission to the end."),
}
_EXPONENTS = range(-2, 15)  # the scripts count in powers of two
_WEBHOOK_RESULTS = {"delivered": "delivered", "pending": "will_retry", "failed": "gave_up"}


@dataclass(frozen=True)
class Health:
    ready: bool  # as /readyz would say
    redis_memory_bytes: int
    redis_max_memory_bytes: int
    redis_replica_missing: bool


def exposition(fleet: FleetView, totals: Totals, answers: Answers, health: Health) -> bytes:
    return generate_latest(_Collector(fleet, totals, answers, health))


@dataclass(frozen=True)
class _Collector:
    fleet: FleetView
    totals: Totals
    answers: Answers
    health: Health

    def collect(self) -> Iterator[Metric]:
        yield _BUILD
        for name, meaning in _HEALTH.items():
            yield GaugeMetricFamily(f"inkmill_{name}", meaning, value=getattr(self.health, name))
        yield from self._load()
        yield from self._totals()
        answers = CounterMetricFamily(
            "inkmill_http_requests", "Answers from this process.", labels=["method", "route", "status"]
        )
        for labels, count in self.answers.items():
            answers.add_metric([str(label) for label in labels], count)
        yield answers

    def _load(self) -> Iterator[Metric]:
        for field, (name, meaning) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"inkmill_{name}", meaning, labels=["model"])
            for model, load in self.fleet.models.items():
                gauge.add_metric([model], getattr(load, field))
            yield gauge
        workers = GaugeMetricFamily("inkmill_workers", "Live workers.", labels=["model", "state"])
        counts = Counter({(model, state): 0 for model in self.fleet.models for state in WorkerState})
        counts.update((worker.model, worker.state) for worker in self.fleet.workers)
        for labels, count in counts.items():
            workers.add_metric(labels, count)
        yield workers

    def _totals(self) -> Iterator[Metric]:
        for field, (name, meaning) in _COUNTERS.items():
            counter = CounterMetricFamily(f"inkmill_{name}", meaning, labels=["model"])
            for model, totals in self.totals.items():
                counter.add_metric([model], totals.get(field, 0))
            yield counter
        ended = CounterMetricFamily("inkmill_jobs_ended", "Jobs that ended.", labels=["model", "status"])
        webhooks = CounterMetricFamily(
            "inkmill_webhook_attempts", "Webhook POSTs.", labels=["model", "result"]
        )
        for model, totals in self.totals.items():
            for status in filter(lambda status: status.ended, Status):
                ended.add_metric([model, status], totals.get(status.in_rq, 0))
            for field, result in _WEBHOOK_RESULTS.items():
                webhooks.add_metric([model, result], totals.get(f"webhooks:{field}", 0))
        yield from (ended, webhooks)
        for field, (name, meaning) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"inkmill_{name}", meaning, labels=["model"])
            for model, totals in self.totals.items():
                histogram.add_metric([model], _buckets(totals, field), totals.get(f"{field}:sum", 0))
            yield histogram


def _buckets(totals: Mapping[str, float], histogram: str) -> list[tuple[str, float]]:
    parts = ((name.partition(":"), count) for name, count in totals.items())
    counts = [(int(part), count) for (name, _, part), count in parts if name == histogram and part != "sum"]
    bounded = [(str(2.0**top), sum(count for power, count in counts if power <= top)) for top in _EXPONENTS]
    return [*bounded, ("+Inf", sum(count for _, count in counts))]
