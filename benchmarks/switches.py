"""A worker's memory over many switches between three small models, on a CPU."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.report import Report
from harness import studio
from harness.cluster import Cluster

WARMING_SWITCHES = 150


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--switches", type=int, default=1000)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    report = Report("a CPU")
    with tempfile.TemporaryDirectory() as name:
        models = studio.declared(studio.make_checkpoints(Path(name)))
        with Cluster(Path(name), model=None, models=models, memory_gib=studio.BUDGET_GIB) as cluster:
            cluster.start_api()
            worker = cluster.start_worker()
            turns = itertools.cycle(studio.JOBS.items())
            digests = set()

            def resident_mib_after(switches):
                for model, fields in itertools.islice(turns, switches):
                    job = cluster.finish(cluster.submit(model=model, **fields))
                    digests.add(job["output"][0]["sha256"])
                return psutil.Process(worker.pid).memory_info().rss / 2**20

            before = resident_mib_after(WARMING_SWITCHES)
            after = resident_mib_after(args.switches)
            counted = len(worker.events("Switched")) - WARMING_SWITCHES
    report.add("switches", counted, at_least=args.switches)
    report.add("the worker grew by, MiB", after - before, at_most=16, from_mib=before)
    report.add("different outputs", len(digests), at_most=len(studio.JOBS))
    return report.finish(args.json)


if __name__ == "__main__":
    sys.exit(main())
