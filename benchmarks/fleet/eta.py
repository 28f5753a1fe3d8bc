"""How far `eta_seconds` is from the time that a job really takes, on real workers with a mix of jobs.

On shared cores a worker's speed swings threefold, as a GPU's does not. So each device operation is stretched
to --slowdown times its own CPU time, which leaves room for the neighbours. 0 turns that off.
"""

import random
import statistics
import time
from datetime import datetime

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.report import Report
from harness.chaos import mixed_inputs
from harness.cluster import Cluster

_LESSON = 20  # jobs, which is about what the pace remembers
_BURSTS = 2


def varied_inputs(count: int, seed: int) -> list[Json]:
    """Edits, guidance and `n`, at sizes and steps that make the dearest job some fifty times the cheapest."""
    chance = random.Random(seed)
    return [
        fields | {"width": side, "height": side, "num_inference_steps": chance.choice([4, 8, 12])}
        for fields in mixed_inputs(count, seed)
        for side in [chance.choice([64, 128, 128, 192, 256])]
    ]


def error(cluster: Cluster, job: Json, read_at: float) -> float:
    """Of the estimate in `job`, as a share of the time that it then had left."""
    took = datetime.fromisoformat(cluster.finish(job, seconds=600)["finished_at"]).timestamp() - read_at
    return float(job["eta_seconds"] / took - 1)


def submit(cluster: Cluster, fields: Json) -> tuple[Json, float]:
    job = cluster.submit(**fields)
    return job, datetime.fromisoformat(job["created_at"]).timestamp()


def arrive(cluster: Cluster, inputs: list[Json], per_second: float, seed: int) -> list[tuple[Json, float]]:
    chance, submitted = random.Random(seed), []
    for fields in inputs:
        time.sleep(chance.expovariate(per_second))
        submitted.append(submit(cluster, fields))
    return submitted


def add(report: Report, name: str, errors: list[float]) -> None:
    sizes = [100 * abs(each) for each in errors]
    report.add(
        f"ETA's median error {name}, %",
        statistics.median(sizes),
        at_most=20,
        p90=statistics.quantiles(sizes, n=10)[-1],
        bias=100 * statistics.median(errors),
        estimates=len(errors),
    )


def poll(cluster: Cluster, chance: random.Random) -> list[tuple[Json, float]]:
    """A few of the unfinished jobs each second, until there are none."""
    polled: list[tuple[Json, float]] = []
    while True:
        jobs, now = cluster.http.get("/v1/jobs", params={"limit": 200}).json()["data"], time.time()
        if not (unfinished := [job for job in jobs if job["eta_seconds"]]):
            return polled
        polled += [(job, now) for job in chance.sample(unfinished, min(5, len(unfinished)))]
        time.sleep(1)


def measure(report: Report, jobs: int, workers: int, slowdown: int, seed: int) -> None:
    """Each part starts with a lesson that is not counted, from which the service learns the pace."""
    chance, inputs = random.Random(seed), varied_inputs(_LESSON + jobs, seed)
    with installation() as cluster:
        for _ in range(workers):
            cluster.start_worker(test_slowdown=slowdown)
        errors = [error(cluster, *submit(cluster, fields)) for fields in inputs]
        add(report, "on an idle fleet", errors[_LESSON:])

        ended = cluster.http.get("/v1/jobs", params={"limit": len(inputs)}).json()["data"]
        capacity = workers / statistics.mean(job["run"]["gpu_seconds"] for job in ended)
        steady = arrive(cluster, inputs, capacity / 2, seed)[_LESSON:]
        add(report, "on a fleet that is half busy", [error(cluster, *each) for each in steady])

        joined, polled = [], []
        for burst in range(1 + _BURSTS):
            submitted = [submit(cluster, fields) for fields in varied_inputs(jobs, seed + burst)]
            later = poll(cluster, chance)
            if burst:
                joined += [error(cluster, *each) for each in submitted]
                polled += [error(cluster, *each) for each in later]
        add(report, "on joining a queue", joined)
        add(report, "at later polls", polled)


if __name__ == "__main__":
    run(measure, __doc__, jobs=40, workers=2, slowdown=3, seed=1)
