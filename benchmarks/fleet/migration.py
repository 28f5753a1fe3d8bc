"""The queue beside the last release's, and that release's jobs through a migration that is killed once.

Times are Redis's own, for its scripts, and the migrating process's CPU time.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.fleet.rig import Json, run
from benchmarks.report import Report
from harness.cluster import Cluster, clean_environment
from harness.commands import INKMILL
from harness.release import RELEASES, released_code
from harness.waiting import until


@contextmanager
def filled(code: str, jobs: int) -> Iterator[tuple[Cluster, Json]]:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.redis.client.config_set("appendfsync", "no")
        path = {"PYTHONPATH": str(released_code(RELEASES[-1]))} if code == "release" else {}
        script = Path(__file__).with_name("queue_traffic.py")
        command = [sys.executable, "-P", script, code, cluster.redis.url, str(jobs)]
        yield cluster, json.loads(subprocess.check_output(command, env=clean_environment() | path))


def compare_queues(report: Report, rounds: int) -> None:
    times: dict[str, list[Json]] = {"release": [], "today": []}
    for code in [*times] * rounds:
        with filled(code, 1500) as (_, microseconds):
            times[code].append(microseconds)
    for name in times["today"][0]:
        before, after = (statistics.median(each[name] for each in runs) for runs in times.values())
        report.add(
            f"{name}, divided by the release's", after / before, at_most=1, us=after, release_us=before
        )


def migrate(report: Report, jobs: int) -> float:
    """Returns the CPU seconds for each job."""
    with filled("release", jobs) as (cluster, _):
        redis = cluster.redis.client
        redis.config_set("appendfsync", "always")

        def cpu_seconds() -> tuple[float, float]:
            ours, server = resource.getrusage(resource.RUSAGE_CHILDREN), redis.info("cpu")
            return ours.ru_utime + ours.ru_stime, server["used_cpu_user"] + server["used_cpu_sys"]

        before = cpu_seconds()
        keys = redis.dbsize()
        with subprocess.Popen([INKMILL, "migrate"], env=cluster.environment()) as doomed:
            until(lambda: redis.dbsize() > keys + jobs / 2, 600)
            doomed.kill()
        assert b"unfinished" in redis.hget("inkmill:installation", "format")
        subprocess.run([INKMILL, "migrate"], env=cluster.environment(), check=True)
        own, server = (after - first for after, first in zip(cpu_seconds(), before, strict=True))
        report.add(f"CPU seconds to migrate {jobs:,} jobs", own + server, in_redis=server)
        moved = sum(1 for _ in redis.scan_iter("inkmill:2:job:*", 5000))
        waiting = redis.zcard("inkmill:2:line:m:normal")
        report.add("jobs lost", abs(jobs - moved) + abs(jobs - jobs * 4 // 5 - waiting), at_most=0)
        return (own + server) / jobs


def measure(report: Report, jobs: int, rounds: int) -> None:
    if rounds:
        compare_queues(report, rounds)
    if jobs:
        few, many = migrate(report, jobs // 10), migrate(report, jobs)
        report.add("time for each job, divided by that among a tenth as many", many / few, at_most=1.2)


if __name__ == "__main__":
    run(measure, __doc__, jobs=100_000, rounds=5)
