"""How soon a killed worker's job runs again, and how soon a drained worker is gone."""

import random
import statistics
import time

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.report import Report
from harness.cluster import Cluster
from harness.forks import Fork
from harness.waiting import until
from inkmill.infra.settings import Settings

GRACE_SECONDS = Settings.model_fields["grace_seconds"].default
H100_STEPS = 40


def slow_job(cluster: Cluster, steps: int, **more: object) -> Json:
    """The harness makes each step last 0.1 s, about as long as an H100's at 1024x1024."""
    return dict(
        cluster.submit(prompt="a red circle [slow]", width=32, height=32, num_inference_steps=steps, **more)
    )


def start_worker(cluster: Cluster) -> Fork:
    """One of those jobs fills its step, as one 1024x1024 image fills an H100's."""
    return cluster.start_worker(test_token_budget=4)


def recover(cluster: Cluster, chance: random.Random, backlog: int) -> float:
    """Seconds from `kill -9` until the job has taken a step on the only other worker."""
    victim = start_worker(cluster)
    job = cluster.until_step(slow_job(cluster, 200))
    survivor = start_worker(cluster)
    others = [slow_job(cluster, H100_STEPS) for _ in range(backlog)]
    time.sleep(chance.uniform(0, H100_STEPS / 10))  # so that the kill falls anywhere in the survivor's job
    killed = time.monotonic()
    victim.kill()
    until(lambda: (seen := cluster.get(job))["attempts"] == 2 and seen["progress"]["step"], 60)
    seconds = time.monotonic() - killed
    cancel(cluster, [job, *others])
    survivor.terminate()
    survivor.wait()
    return seconds


def drain(cluster: Cluster, chance: random.Random, steps: int, n: int) -> tuple[float, int]:
    """Seconds from SIGTERM to the exit of a worker with two jobs, and the attempts that it cost them."""
    worker = start_worker(cluster)
    jobs = [slow_job(cluster, steps, n=n) for _ in range(2)]
    cluster.until_step(jobs[0], chance.randint(1, 5))
    told = time.monotonic()
    worker.terminate()
    assert worker.wait() == 0, worker.log
    seconds, jobs = time.monotonic() - told, [cluster.get(job) for job in jobs]
    assert {job["status"] for job in jobs} <= {"queued", "succeeded"}, jobs
    cancel(cluster, jobs)
    return seconds, sum(job["attempts"] - (job["status"] == "succeeded") for job in jobs)


def cancel(cluster: Cluster, jobs: list[Json]) -> None:
    for job in jobs:
        cluster.http.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()


def measure(report: Report, trials: int, seed: int) -> None:
    chance = random.Random(seed)
    with installation() as cluster:
        for name, backlog in {"an idle fleet": 0, "a fleet with a backlog": 10}.items():
            times = [recover(cluster, chance, backlog) for _ in range(trials)]
            label = f"from kill -9 to running again on {name}, worst seconds"
            report.add(label, max(times), at_most=15, median=statistics.median(times))
        charged = 0
        for name, shape in {
            "a job that fits": (40, 1),
            "one that does not": (200, 1),
            "n=4": (40, 4),
        }.items():
            seconds, attempts = zip(
                *(drain(cluster, chance, *shape) for _ in range(max(1, trials // 2))), strict=True
            )
            report.add(
                f"from SIGTERM to exit with {name}, worst seconds", max(seconds), at_most=GRACE_SECONDS
            )
            charged += sum(attempts)
        report.add("attempts charged by drains", charged, at_most=0)


if __name__ == "__main__":
    run(measure, __doc__, trials=5, seed=1)
