"""Whether keys share a worker: a short job beside another key's backlog, and ten keys with unequal jobs.

Each device operation is stretched to --slowdown times its own CPU time, as in `eta`, and a step takes one
picture at a time, as a large one does on a GPU.
"""

import statistics
import time
from contextlib import ExitStack

import uvloop

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.fleet.wire import submit_many
from benchmarks.report import Report
from harness.cluster import QUICK, Cluster
from harness.waiting import until

LONG = QUICK | {"width": 384, "height": 384, "num_inference_steps": 40}
SHORT = QUICK | {"num_inference_steps": 8}
STEPS = (4, 6, 10, 16, 25, 40, 64, 100, 150, 200)  # of the ten keys' jobs, which differ fiftyfold


def total_seconds(cluster: Cluster, fields: Json) -> float:
    return float(cluster.finish(cluster.submit(**fields))["timings"]["total_seconds"])


def short_beside_backlog(report: Report, cluster: Cluster, backlog: int, trials: int) -> None:
    alone = statistics.median(total_seconds(cluster, SHORT) for _ in range(trials))
    long = cluster.finish(cluster.submit(**LONG))
    step = long["gpu_seconds"] / LONG["num_inference_steps"]
    key = cluster.create_key()
    uvloop.run(submit_many(cluster, key, backlog, {"input": LONG, "group": "backlog"}))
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
    with cluster.client(key) as http:
        http.post("/v1/groups/backlog/cancel").raise_for_status()
    until(lambda: [worker["state"] for worker in cluster.fleet()["workers"]] == ["idle"])


def ten_keys(report: Report, cluster: Cluster, rounds: int) -> None:
    """Each key has more work than it will get. The count stops after `rounds` of the longest jobs."""
    worker = cluster.processes[-1]
    worker.terminate()
    worker.wait()
    keys = [cluster.create_key() for _ in STEPS]
    for key, steps in zip(keys, STEPS, strict=True):
        body = {"input": QUICK | {"width": 128, "height": 128, "num_inference_steps": steps}}
        uvloop.run(submit_many(cluster, key, (rounds + 3) * max(STEPS) // steps, body))
    cluster.start_worker(test_token_budget=1)
    with ExitStack() as stack:
        clients = [stack.enter_context(cluster.client(key)) for key in keys]
        owners = [client.get("/v1/me").json()["id"] for client in clients]
        while len(clients[-1].get("/v1/jobs", params={"status": "succeeded"}).json()["data"]) < rounds:
            time.sleep(0.5)
        usage = {row["owner"]: row["gpu_seconds"] for row in cluster.http.get("/v1/usage").json()["data"]}
    seconds = [usage[owner] for owner in owners]
    mean = statistics.mean(seconds)
    furthest = 100 * max(abs(each / mean - 1) for each in seconds)
    shares = {f"steps_{steps}": each / mean for steps, each in zip(STEPS, seconds, strict=True)}
    report.add(
        "ten keys' GPU time, furthest from equal, %", furthest, at_most=10, mean_seconds=mean, **shares
    )


def measure(report: Report, backlog: int, trials: int, rounds: int, slowdown: int) -> None:
    with installation() as cluster:
        cluster.start_worker(test_slowdown=slowdown, test_token_budget=1)
        short_beside_backlog(report, cluster, backlog, trials)
        ten_keys(report, cluster, rounds)


if __name__ == "__main__":
    run(measure, __doc__, backlog=5000, trials=20, rounds=15, slowdown=3)
