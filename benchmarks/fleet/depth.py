"""Whether requests slow down as the queue grows: one key's short queue and many keys' long one take turns."""

import asyncio
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import uvloop

from benchmarks.fleet.rig import installation, run
from benchmarks.fleet.wire import JOB, Wire, connect, request, submit_many
from benchmarks.report import Report
from harness.cluster import Cluster
from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.queue.job import Priority, new_id
from inkmill.infra.queue.jobs import Admission, JobQueue
from inkmill.infra.queue.leases import Leases
from inkmill.infra.queue.quota import Quota
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings

Result = TypeVar("Result")

SHORT = 100
LIMITS = Quota(max_waiting=10**9, per_minute=10**9, max_running=10**9, monthly_gpu_seconds=1e12)


@dataclass
class Subject:
    """One installation, and the times that its requests took."""

    wire: Wire
    leases: Leases
    operator_key: str
    keys: list[str]
    ids: list[str]
    milliseconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    async def take_turn(self, chance: random.Random) -> None:
        """One request of each kind, which leaves the queue as long as it was."""
        submit = request(chance.choice(self.keys), "/v1/jobs", JOB)
        self.ids.append(json.loads(await self._time("submit", self.wire.ask(submit)))["id"])
        claimed = await self._time("claim", self.leases.claim(list(Priority), empty=True))
        assert claimed
        await self.leases.succeed(claimed, None, gpu_seconds=0, cost=0)
        self.ids.remove(claimed.id)
        poll = request(self.operator_key, f"/v1/jobs/{chance.choice(self.ids)}")
        assert json.loads(await self._time("poll", self.wire.ask(poll)))["status"] == "queued"
        fleet = await self._time("/v1/fleet", self.wire.ask(request(self.operator_key, "/v1/fleet")))
        assert json.loads(fleet)["models"]["sandbox"]["queued"] == len(self.ids)

    async def _time(self, name: str, call: Awaitable[Result]) -> Result:
        began = time.perf_counter()
        result = await call
        self.milliseconds[name].append(1000 * (time.perf_counter() - began))
        return result


@asynccontextmanager
async def filled(cluster: Cluster, jobs: int, key_count: int) -> AsyncIterator[Subject]:
    """Each key sends its whole lot at once, so that fair turns take jobs from all over the queue."""
    database = Database(cluster.redis.url)
    keyring = Keyring(database)
    keys = await asyncio.gather(*(keyring.create("a key", LIMITS) for _ in range(key_count)))
    queue = JobQueue(database, Settings())
    sample = await queue.cancel((await submit_many(cluster, keys[0], 1))[0])
    assert sample
    ids = []
    for key in await keyring.all():  # Copies of a real job, since HTTP would take several times as long.
        applications = [
            Admission(new_id(key.id, None), key.id, sample.model, "", LIMITS)
            for _ in range(jobs // key_count)
        ]
        await asyncio.gather(*(queue.submit(each, sample.order, cost=sample.cost) for each in applications))
        ids += [each.id for each in applications]
    operator_key = await keyring.create("the operator", Quota(), operator=True)
    async with connect(cluster) as wire:
        yield Subject(wire, Leases(database, "benchmark", "sandbox", 600), operator_key, keys, ids)
    await database.close()


async def compare(
    report: Report, short: Cluster, long: Cluster, jobs: int, keys: int, turns: int, seed: int
) -> None:
    empty_bytes = long.redis.client.info("memory")["used_memory"]
    async with filled(long, jobs, keys) as deep, filled(short, SHORT, 1) as shallow:
        full_bytes = long.redis.client.info("memory")["used_memory"]
        chance = random.Random(seed)
        for _ in range(turns):
            for subject in chance.sample([shallow, deep], 2):
                await subject.take_turn(chance)
    for name in shallow.milliseconds:
        short_ms = statistics.median(shallow.milliseconds[name])
        long_ms = statistics.median(deep.milliseconds[name])
        label = f"{name} with {jobs:,} jobs of {keys:,} keys waiting, divided by {SHORT} of one"
        report.add(label, long_ms / short_ms, at_most=1.5, short_ms=short_ms, long_ms=long_ms)
    report.add("bytes of Redis for a waiting job", (full_bytes - empty_bytes) / jobs)


def measure(report: Report, jobs: int, keys: int, turns: int, seed: int) -> None:
    with installation() as short, installation() as long:
        uvloop.run(compare(report, short, long, jobs, keys, turns, seed))


if __name__ == "__main__":
    run(measure, __doc__, jobs=100_000, keys=1000, turns=1000, seed=1)
