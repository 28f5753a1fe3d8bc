"""How fast one API process accepts jobs, beside bare RQ enqueues of the same job into the same Redis."""

import secrets
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import uvloop
from rq import Queue
from rq.serializers import JSONSerializer

from benchmarks.fleet.rig import installation, run
from benchmarks.fleet.wire import JOB, submit_many
from benchmarks.report import Report
from harness.cluster import Cluster

# Threads share Redis's syncs of its disk but contend for Python's lock, so RQ's better rate of these counts.
_RQ_THREADS = (1, 8)


def enqueue_many(cluster: Cluster, count: int, threads: int) -> None:
    queue = Queue("bare", connection=cluster.redis.client, serializer=JSONSerializer)

    def enqueue(share: int) -> None:
        for _ in range(share, count, threads):
            queue.enqueue("inkmill.job", kwargs=JOB, job_id=secrets.token_hex(14), unique=True)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(enqueue, range(threads)))


def race(cluster: Cluster, key: str, jobs: int) -> dict[str, float]:
    """Jobs a second, for one turn of each."""

    def rate(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return jobs / (time.perf_counter() - began)

    return {
        "api": rate(lambda: uvloop.run(submit_many(cluster, key, jobs))),
        "rq": max(rate(partial(enqueue_many, cluster, jobs, threads)) for threads in _RQ_THREADS),
    }


def measure(report: Report, jobs: int, rounds: int) -> None:
    with installation() as cluster:
        # A created key is looked up on each request, and these quotas are counted but never met.
        key = cluster.create_key(max_waiting=10**9, per_minute=10**9)
        race(cluster, key, 100)
        for policy in ("always", "everysec"):  # With the second, RQ does not wait for the disk.
            cluster.redis.client.config_set("appendfsync", policy)
            turns = [race(cluster, key, jobs) for _ in range(rounds)]
            report.add(
                f"the API's rate, divided by bare RQ's, appendfsync {policy}",
                statistics.median(turn["api"] / turn["rq"] for turn in turns),
                at_least=0.4,
                api_per_second=statistics.median(turn["api"] for turn in turns),
                rq_per_second=statistics.median(turn["rq"] for turn in turns),
            )


if __name__ == "__main__":
    run(measure, __doc__, jobs=1000, rounds=7)
