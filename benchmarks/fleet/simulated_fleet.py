"""A model of a fleet under Kubernetes' autoscaler, as infra/deploy/ configures it. No process is real."""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from inkmill.infra.queue.fleet import Load

Policy = Callable[[Load], int]

SYNC_SECONDS = 15  # how often the autoscaler reads its metric
STABILIZATION_SECONDS = 300  # it scales down to the highest reading of this long
TOLERANCE = 0.1  # and ignores a reading this near to the present size


@dataclass(frozen=True)
class Outcome:
    waits: list[float]  # seconds from each job's arrival to its start
    gpu_hours: float  # paid for, from asking for a worker to its exit
    most_workers: int


@dataclass(order=True, slots=True)
class Worker:
    free_at: float
    ready_at: float = field(compare=False)
    asked_at: float = field(compare=False)


@dataclass
class SimulatedFleet:
    """Each worker makes one job at a time, first come, first served, and a stopped one finishes its job."""

    policy: Policy
    max_workers: int
    start_seconds: float
    window_seconds: float
    chance: random.Random
    _workers: list[Worker] = field(default_factory=list)  # a heap, by when each is free
    _queue: deque[tuple[float, float]] = field(default_factory=deque)
    _ends: list[float] = field(default_factory=list)  # of the jobs that may still be running
    _readings: deque[int] = field(default_factory=lambda: deque(maxlen=STABILIZATION_SECONDS // SYNC_SECONDS))
    _waits: list[float] = field(default_factory=list)
    _paid_seconds: float = 0
    _arriving: float = 0

    def run(self, jobs: Sequence[tuple[float, float]]) -> Outcome:
        """`jobs` are (arrival, GPU-seconds), in order."""
        coming, now, most = deque(jobs), 0.0, 0
        while coming or self._queue or self._workers:
            now += SYNC_SECONDS
            self._arriving *= math.exp(-SYNC_SECONDS / self.window_seconds)
            while coming and coming[0][0] <= now:
                arrival, cost = job = coming.popleft()
                self._arriving += cost / self.window_seconds * math.exp((arrival - now) / self.window_seconds)
                self._queue.append(job)
            self._work_until(now)
            self._scale(now)
            most = max(most, len(self._workers))
        return Outcome(self._waits, self._paid_seconds / 3600, most)

    def _work_until(self, now: float) -> None:
        while self._queue and self._workers and (worker := self._workers[0]).free_at <= now:
            arrival, cost = self._queue.popleft()
            start = max(arrival, worker.free_at)
            self._waits.append(start - arrival)
            worker.free_at = start + cost
            self._ends.append(worker.free_at)
            heapq.heapreplace(self._workers, worker)
        self._ends = [end for end in self._ends if end > now]

    def _scale(self, now: float) -> None:
        load = Load(
            queued=len(self._queue),
            running=len(self._ends),
            ready_workers=sum(worker.ready_at <= now for worker in self._workers),
            backlog_seconds=sum(cost for _, cost in self._queue) + sum(end - now for end in self._ends),
            arriving_seconds_per_second=self._arriving,
        )
        size, reading = len(self._workers), self.policy(load)
        self._readings.append(
            size if abs(reading - size) <= TOLERANCE * size else min(reading, self.max_workers)
        )
        ready_at = now + self.start_seconds
        self._workers += [Worker(ready_at, ready_at, now) for _ in range(self._readings[-1] - size)]
        # Pods that are still starting go first, and then any.
        self._workers.sort(key=lambda worker: (worker.ready_at > now, self.chance.random()))
        while len(self._workers) > max(self._readings):
            worker = self._workers.pop()
            self._paid_seconds += (
                now if worker.ready_at > now else max(now, worker.free_at)
            ) - worker.asked_at
        heapq.heapify(self._workers)
