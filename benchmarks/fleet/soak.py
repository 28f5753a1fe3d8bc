"""Whether memory stays flat while one worker makes thousands of jobs, of hundreds of sizes, and they expire.

A warm-up of a few sizes, the largest among them, fills the prefix cache and the allocator's pools. Whatever
grows after it grows with the number of sizes or of jobs.
"""

import math
import random

import psutil

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.report import Report
from harness.cluster import Cluster
from harness.waiting import until
from inkmill.infra.redis.keyspace import Key

_MIB = 2**20
_AT_ONCE = 10
_WARM_UP_SIZES = 10
_SETTLED_CLAIM_SECONDS = 300
_CACHE_GIB = 0.002  # small enough for the warm-up to fill
_MOST_GROWTH_MIB = {"the worker": 64, "the API": 16, "Redis": 1}  # its buffers alone vary by half of one


def smallest_sizes(count: int) -> list[tuple[int, int]]:
    sides = range(32, 32 * (math.isqrt(count) * 2 + 1), 32)
    return sorted(((width, height) for width in sides for height in sides), key=math.prod)[:count]


def make(cluster: Cluster, sizes: list[tuple[int, int]], jobs: int, chance: random.Random) -> None:
    """Every prompt is new. One job in ten is an edit, one has two outputs, and all have a webhook."""
    reference = cluster.receiver.serve("/reference", cluster.download(cluster.finish(cluster.submit())))
    held: list[Json] = []
    for number in range(jobs):
        width, height = sizes[number % len(sizes)]
        job = cluster.submit(
            prompt=f"a red circle {chance.getrandbits(chance.randint(30, 90))}",
            width=width,
            height=height,
            images=[reference] if chance.random() < 0.1 else None,
            n=2 if chance.random() < 0.1 else 1,
            webhook=cluster.receiver.url,
        )
        held.append(job)
        if len(held) == _AT_ONCE:
            cluster.finish(held.pop(0))
    for job in held:
        cluster.finish(job)


def read(cluster: Cluster, worker_pid: int) -> dict[str, float]:
    """Each process's MiB, and the entries in all of Redis's keys, once every job has expired."""
    until(lambda: not cluster.http.get("/v1/jobs").json()["data"], 120)
    redis = cluster.redis.client
    # Receipts outlast the last jobs by some seconds, and their number follows the pace of those jobs.
    until(lambda: not redis.keys(Key.RECEIPT("*")), 120)
    # Redis itself drops a settled claim's record some minutes later. This spares waiting for that.
    for claim in redis.scan_iter(Key.CLAIM("*")):
        if 0 < redis.ttl(claim) <= _SETTLED_CLAIM_SECONDS:
            redis.delete(claim)
    counts = {b"hash": redis.hlen, b"zset": redis.zcard, b"set": redis.scard, b"list": redis.llen}
    entries = sum(counts.get(redis.type(key), redis.exists)(key) for key in redis.scan_iter())
    worker, api = (psutil.Process(pid).memory_info().rss / _MIB for pid in (worker_pid, cluster.api.pid))
    redis_mib = redis.info("memory")["used_memory"] / _MIB
    return {"the worker": worker, "the API": api, "Redis": redis_mib, "entries": entries}


def measure(report: Report, jobs: int, sizes: int, warm_up_jobs: int, seed: int) -> None:
    chance, shapes = random.Random(seed), smallest_sizes(sizes)
    warm_up_shapes = [shapes[-1], *chance.sample(shapes, min(sizes, _WARM_UP_SIZES - 1))]
    chance.shuffle(shapes)
    with installation(job_retention_seconds=15, image_retention_seconds=15, cache_gib=_CACHE_GIB) as cluster:
        worker, readings = cluster.start_worker(), []
        for turn in ((warm_up_shapes, warm_up_jobs), (shapes, jobs // 2), (shapes, jobs - jobs // 2)):
            make(cluster, *turn, chance)
            readings.append(read(cluster, worker.pid))
        report.add("jobs after the warm-up", jobs, sizes=min(sizes, jobs // 2))
        for name, most in _MOST_GROWTH_MIB.items():
            warm, half, end = (reading[name] for reading in readings)
            report.add(f"MiB that {name} gained", end - warm, at_most=most, warm=warm, halfway=half, end=end)
        # Only a histogram's buckets may be new.
        before, after = readings[0]["entries"], readings[-1]["entries"]
        report.add("entries that Redis gained", after - before, at_most=10, warm=before)
        report.add("files left in the store", len(cluster.stored()), at_most=0)


if __name__ == "__main__":
    run(measure, __doc__, jobs=2000, sizes=300, warm_up_jobs=100, seed=1)
