"""What the fleet's benchmarks share: their flags, their report, and an installation to run on."""

import argparse
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from benchmarks.report import Report
from harness.cluster import Cluster
from harness.servers import S3Server

Json = dict[str, Any]


class LoadedReport(Report):
    """Every process here shares the machine's cores, so each figure comes with the load average."""

    def add(self, name: str, value: float, **more: Any) -> None:
        super().add(name, value, **more, load=os.getloadavg()[0])


def run(measure: Callable[..., None], description: str | None, **defaults: int) -> NoReturn:
    """Make a flag of each default, call `measure(report, **flags)`, and exit with 1 on a missed target."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    for name, default in defaults.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=int, default=default, help=f"default {default}"
        )
    flags = vars(parser.parse_args())
    path, report = flags.pop("json"), LoadedReport(_hardware())
    measure(report, **flags)
    raise SystemExit(report.finish(path))


@contextmanager
def installation(*, api: bool = True, **settings: object) -> Iterator[Cluster]:
    """Redis, SeaweedFS and one API process, with the product's defaults but for `settings`."""
    with tempfile.TemporaryDirectory(prefix="inkmill-benchmark-") as folder:
        s3 = S3Server(Path(folder, "seaweedfs"))
        try:
            with Cluster(Path(folder), s3.start(), **settings) as cluster:
                if api:
                    cluster.start_api()
                yield cluster
        finally:
            s3.kill()


def _hardware() -> str:
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", facts.read_text()) if facts.exists() else None
    return f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}"
