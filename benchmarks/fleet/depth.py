"""Whether requests slow down as the queue grows: a short queue and a long one take turns."""

import json
import random
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field

import uvloop

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.fleet.wire import JOB, Wire, connect, request, submit_many
from benchmarks.report import Report
from harness.cluster import Cluster

SHORT = 100


@dataclass
class Subject:
    wire: Wire
    key: str
    waiting: list[str]
    milliseconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    async def take_turn(self, chance: random.Random) -> None:
        """One request of each kind, which leaves the queue as long as it was."""
        job = await self._time("submit", "/v1/jobs", JOB)
        await self.wire.ask(request(self.key, f"/v1/jobs/{job['id']}/cancel", {"undo": True}))
        await self._time("poll", f"/v1/jobs/{chance.choice(self.waiting)}")
        fleet = await self._time("/v1/fleet", "/v1/fleet")
        assert fleet["models"]["sandbox"]["queued"] == len(self.waiting)

    async def _time(self, name: str, path: str, body: Json | None = None) -> Json:
        prepared, began = request(self.key, path, body), time.perf_counter()
        answer = await self.wire.ask(prepared)
        self.milliseconds[name].append(1000 * (time.perf_counter() - began))
        return dict(json.loads(answer))


async def compare(
    report: Report, clusters: list[Cluster], keys: list[str], jobs: int, turns: int, seed: int
) -> None:
    empty_bytes = clusters[1].redis.client.info("memory")["used_memory"]
    ids = [await submit_many(*each) for each in zip(clusters, keys, (SHORT, jobs), strict=True)]
    full_bytes = clusters[1].redis.client.info("memory")["used_memory"]
    async with connect(clusters[0]) as first, connect(clusters[1]) as second:
        subjects = list(map(Subject, (first, second), keys, ids))
        chance = random.Random(seed)
        for _ in range(turns):
            for subject in chance.sample(subjects, 2):
                await subject.take_turn(chance)
    for name in subjects[0].milliseconds:
        short_ms, long_ms = (statistics.median(subject.milliseconds[name]) for subject in subjects)
        label = f"{name} with {jobs:,} waiting, over {SHORT}"
        report.add(label, long_ms / short_ms, at_most=1.5, short_ms=short_ms, long_ms=long_ms)
    report.add("bytes of Redis for a waiting job", (full_bytes - empty_bytes) / jobs)


def measure(report: Report, jobs: int, turns: int, seed: int) -> None:
    with installation() as short, installation() as long:
        keys = [cluster.create_key(max_waiting=10**9, per_minute=10**9) for cluster in (short, long)]
        uvloop.run(compare(report, [short, long], keys, jobs, turns, seed))


if __name__ == "__main__":
    run(measure, __doc__, jobs=100_000, turns=1000, seed=1)
