"""Three-stage chains in one group, each stage with a destination, through kills of workers and of Redis."""

import time

from benchmarks.fleet.rig import installation, run
from benchmarks.report import Report
from harness.catalogue import run_catalogue
from harness.chaos import Chaos, shuffled


def measure(report: Report, chains: int, worker_kills: int, redis_kills: int, seed: int) -> None:
    faults = shuffled(["kill_worker"] * worker_kills + ["kill_redis"] * redis_kills, seed)
    with installation() as cluster:
        began = time.monotonic()
        jobs, findings = run_catalogue(Chaos(cluster, 2, seed), chains, faults)
        report.add("jobs", len(jobs), faults=len(faults), seconds=time.monotonic() - began)
    # Faults that met no job would prove nothing.
    report.add("attempts lost to faults", sum(job["attempts"] - 1 for job in jobs), at_least=worker_kills / 2)
    for job in jobs:
        if job["error"]:
            print(f"{job['id']} failed after {job['attempts']} attempts: {job['error']['message']}")
    for name, count in findings.items():
        report.add(name, count, at_most=0)


if __name__ == "__main__":
    run(measure, __doc__, chains=200, worker_kills=8, redis_kills=3, seed=1)
