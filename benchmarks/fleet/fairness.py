"""Whether keys share a worker: a short job beside another key's backlog, and ten keys with unequal jobs.

A step takes one picture at a time, as a large one does on a GPU. In the first part, each device operation is
stretched to --slowdown times its own CPU time, as in `eta`. --trials 0 or --rounds 0 leaves a part out.
"""

import statistics
import time
from contextlib import ExitStack

import uvloop

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.fleet.wire import submit_many
from benchmarks.report import Report
from harness.cluster import QUICK, Cluster
from inkmill.infra.redis.keyspace import Key

LONG = QUICK | {"width": 384, "height": 384, "num_inference_steps": 40}
SHORT = QUICK | {"num_inference_steps": 8}
# The side and the steps of each of the ten keys' jobs. A small picture's step on a CPU takes much longer than
# its cost foretells, so equal time also needs the queue to correct its forecasts.
SHAPES = ((32, 1), (64, 2), (32, 6), (96, 10), (64, 16), (128, 20), (32, 40), (96, 50), (64, 70), (128, 80))


def total_seconds(cluster: Cluster, fields: Json) -> float:
    return float(cluster.finish(cluster.submit(**fields))["timings"]["total_seconds"])


def short_beside_backlog(report: Report, cluster: Cluster, backlog: int, trials: int) -> None:
    alone = statistics.median(total_seconds(cluster, SHORT) for _ in range(trials))
    long = cluster.finish(cluster.submit(**LONG))
    step = long["gpu_seconds"] / LONG["num_inference_steps"]
    key = cluster.create_key()
    uvloop.run(submit_many(cluster, key, backlog, {"input": LONG}))
    beside = []
    for trial in range(trials):
        time.sleep(step * (1 + trial / trials))
        beside.append(total_seconds(cluster, SHORT))
    report.add(
        f"a short job beside {backlog:,} long ones, worst seconds",
        max(beside),
        at_most=2 * alone + 2 * step,
        median=statistics.median(beside),
        alone=alone,
        long_job=long["gpu_seconds"],
        long_step=step,
    )


def ten_keys(report: Report, cluster: Cluster, rounds: int) -> None:
    """Each key has more work than it will get. The count stops after `rounds` of the longest jobs."""
    keys = [cluster.create_key() for _ in SHAPES]
    _, most_steps = SHAPES[-1]
    costs = []
    for key, (side, steps) in zip(keys, SHAPES, strict=True):
        fields = QUICK | {"width": side, "height": side, "num_inference_steps": steps}
        ids = uvloop.run(submit_many(cluster, key, 3 * rounds * most_steps // steps, {"input": fields}))
        costs.append(float(cluster.redis.client.hget(Key.JOB(ids[0]), "cost")))
    report.add("the dearest job's cost, divided by the cheapest's", max(costs) / min(costs), at_least=50)
    cluster.start_worker(test_token_budget=1)
    with ExitStack() as stack:
        clients = [stack.enter_context(cluster.client(key)) for key in keys]
        owners = [client.get("/v1/me").json()["id"] for client in clients]
        while len(clients[-1].get("/v1/jobs", params={"status": "succeeded"}).json()["data"]) < rounds:
            time.sleep(0.5)
        usage = {row["owner"]: row for row in cluster.http.get("/v1/usage").json()["data"]}
        assert all(client.get("/v1/jobs", params={"status": "queued"}).json()["data"] for client in clients)
    seconds = [usage[owner]["gpu_seconds"] for owner in owners]
    per_job = [usage[owner]["gpu_seconds"] / usage[owner]["jobs"] for owner in owners]
    report.add("the longest job's time, divided by the shortest's", max(per_job) / min(per_job))
    mean = statistics.mean(seconds)
    furthest = 100 * max(abs(each / mean - 1) for each in seconds)
    shares = {f"steps_{steps}": each / mean for (_, steps), each in zip(SHAPES, seconds, strict=True)}
    report.add(
        "ten keys' GPU time, furthest from equal, %", furthest, at_most=10, mean_seconds=mean, **shares
    )


def measure(report: Report, backlog: int, trials: int, rounds: int, slowdown: int) -> None:
    if trials:
        with installation() as cluster:
            cluster.start_worker(test_slowdown=slowdown, test_token_budget=1)
            short_beside_backlog(report, cluster, backlog, trials)
    if rounds:
        with installation() as cluster:
            ten_keys(report, cluster, rounds)


if __name__ == "__main__":
    run(measure, __doc__, backlog=5000, trials=20, rounds=12, slowdown=3)
