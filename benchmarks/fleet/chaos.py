"""Jobs through kills, pauses and outages, with the default lease and attempts, against a calm run."""

import time

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.report import Report
from harness.chaos import Chaos, mixed_inputs


def calm_run(inputs: list[Json]) -> list[Json]:
    with installation() as cluster:
        for _ in range(2):
            cluster.start_worker()
        return [cluster.finish(job, seconds=600) for job in [cluster.submit(**fields) for fields in inputs]]


def measure(
    report: Report, jobs: int, kills: int, each_other: int, store_outage_seconds: int, seed: int
) -> None:
    inputs = mixed_inputs(jobs, seed)
    calm = calm_run(inputs)
    others = ["pause_worker", "drain_worker", "kill_redis", "kill_api"]
    faults = ["kill_worker"] * kills + others * each_other + ["kill_store", "freeze_store"]
    with installation() as cluster:
        began, chaos = time.monotonic(), Chaos(cluster, 3, seed, store_outage_seconds)
        ended = chaos.run(inputs, faults)
        report.add(
            "jobs",
            len(ended),
            images=sum(len(job["output"]) for job in ended),
            edits=sum("images" in fields for fields in inputs),
            faults=len(faults),
            seconds=time.monotonic() - began,
        )
        # Faults that met no job would prove nothing.
        attempts = [job["attempts"] for job in ended]
        report.add(
            "attempts lost to faults",
            sum(attempts) - jobs,
            at_least=kills / 2,
            most_for_one=max(attempts) - 1,
        )
        for name, count in chaos.audit.findings(ended, calm).items():
            report.add(name, count, at_most=0)
        report.add("webhook deliveries", chaos.audit.deliveries)


if __name__ == "__main__":
    run(measure, __doc__, jobs=2000, kills=50, each_other=3, store_outage_seconds=60, seed=1)
