"""Jobs through kills, outages and failovers, with the default lease and attempts."""

import time

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.report import Report
from harness.chaos import Chaos, mixed_inputs, shuffled


def calm_run(inputs: list[Json]) -> list[Json]:
    with installation(api=False) as cluster:
        cluster.start_api()
        for _ in range(2):
            cluster.start_worker()
        return [cluster.finish(job, seconds=600) for job in [cluster.submit(**fields) for fields in inputs]]


def measure(
    report: Report, jobs: int, kills: int, each_other: int, store_outage_seconds: int, seed: int
) -> None:
    others = ["pause_worker", "drain_worker", "kill_redis", "kill_api", "lose_replies", "start_strays"]
    mixed = ["kill_worker"] * kills + others * each_other + ["kill_store", "freeze_store"]
    faults = [*shuffled(mixed, seed), "move_to_sentinel", *["fail_over"] * each_other]
    inputs = mixed_inputs(jobs, seed)
    calm = calm_run(inputs)
    with installation(api=False) as cluster:
        cluster.use_proxy()
        cluster.start_api()
        began = time.monotonic()
        chaos = Chaos(cluster, 3, seed, store_outage_seconds)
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
        for job in ended:
            if job["error"]:
                print(f"{job['id']} failed after {job['attempts']} attempts: {job['error']['message']}")
        for name, count in chaos.audit.findings(ended, calm).items():
            report.add(name, count, at_most=0)
        report.add("replies of Redis that were lost", cluster.proxy.lost)
        report.add("webhook deliveries", chaos.audit.deliveries)


if __name__ == "__main__":
    run(measure, __doc__, jobs=2000, kills=50, each_other=3, store_outage_seconds=60, seed=1)
