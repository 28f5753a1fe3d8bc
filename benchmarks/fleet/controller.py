"""A controller that only follows `desired_workers` takes real workers from 0 to N to 0 in a burst."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.fleet.rig import installation, run
from benchmarks.report import Report
from harness.chaos import mixed_inputs
from harness.cluster import Cluster
from harness.forks import Fork

_POLL_SECONDS = 1
_BURST_SECONDS = 10
_LONGEST_SECONDS = 300


@dataclass
class Controller:
    cluster: Cluster
    most: int
    chance: random.Random
    workers: list[Fork] = field(default_factory=list)
    stopped: list[Fork] = field(default_factory=list)

    def follow(self) -> int:
        """Like an autoscaler, it stops workers without knowing which are busy. Returns how many it keeps."""
        desired = min(self.cluster.fleet()["models"]["sandbox"]["desired_workers"], self.most)
        while len(self.workers) < desired:
            self.workers.append(self.cluster.run("worker"))
        while len(self.workers) > desired:
            self.stopped.append(self.workers.pop(self.chance.randrange(len(self.workers))))
            self.stopped[-1].terminate()
        return len(self.workers)


def burst(cluster: Cluster, jobs: int, seed: int) -> list[str]:
    ids = []
    for fields in mixed_inputs(jobs, seed):
        ids.append(cluster.submit(**fields)["id"])
        time.sleep(_BURST_SECONDS / jobs)
    return ids


def measure(report: Report, jobs: int, workers: int, seed: int) -> None:
    # The sandbox's jobs are some thirty times shorter than an H100's, so the targets are shorter too.
    with (
        installation(target_wait_seconds=5, arrival_window_seconds=5) as cluster,
        ThreadPoolExecutor() as clients,
    ):
        controller, began = Controller(cluster, workers, random.Random(seed)), time.monotonic()
        sizes = [controller.follow()]
        submitting = clients.submit(burst, cluster, jobs, seed)
        while time.monotonic() - began < _LONGEST_SECONDS:
            time.sleep(_POLL_SECONDS)
            submitted = submitting.done()
            sizes.append(controller.follow())
            if submitted and not sizes[-1]:
                break
        seconds, codes = time.monotonic() - began, [worker.wait() for worker in controller.stopped]
        ended = [cluster.get(job) for job in submitting.result()]
        print("Workers at each poll:", *sizes)
        report.add("workers before the burst", sizes[0], at_most=0)
        served = sum(bool(worker.events("Job succeeded")) for worker in controller.stopped)
        report.add("workers at its height", max(sizes), at_least=workers)
        report.add("workers that made images", served, at_least=workers)
        report.add("workers after it", len(cluster.fleet()["workers"]), at_most=0, seconds=seconds)
        report.add("workers that exited with an error", sum(code != 0 for code in codes), at_most=0)
        report.add("jobs that did not succeed", sum(job["status"] != "succeeded" for job in ended), at_most=0)
        report.add("jobs that were charged an attempt", sum(job["attempts"] > 1 for job in ended), at_most=0)


if __name__ == "__main__":
    run(measure, __doc__, jobs=400, workers=4, seed=1)
