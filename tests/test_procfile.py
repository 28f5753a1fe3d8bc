import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil

from harness.cluster import clean_environment
from harness.commands import INKMILL, ROOT, connect, draw, running


def test_the_procfiles_lines_serve_a_job_and_the_web_one_never_loads_torch(cluster, s3):
    lines = dict(line.split(": ", 1) for line in (ROOT / "Procfile").read_text().splitlines())
    environment = clean_environment() | s3.variables
    environment |= {
        "PATH": f"{INKMILL.parent}:{environment['PATH']}",
        "PORT": str(cluster.port),
        "REDIS_URL": cluster.redis.url,
        "INKMILL_STORE": f"s3://{s3.bucket}/procfile",
        "INKMILL_MODEL": "sandbox",
        "INKMILL_DEVICE": "cpu",
        "INKMILL_API_KEY": "key",
    }
    subprocess.run(lines["release"].split(), env=environment, check=True)
    with ExitStack() as stack:
        web, worker = (
            stack.enter_context(
                running(lines[name].split(), environment, Path(cluster.folder, f"{name}.log"))
            )
            for name in ("web", "worker")
        )
        assert draw(connect(cluster.port, web, "key")).startswith(b"\x89PNG")
        loaded = [
            any("libtorch" in each.path for each in psutil.Process(p.pid).memory_maps())
            for p in (web, worker)
        ]
        assert loaded == [False, True]
        assert (worker.stop(20), web.stop(20)) == (0, 0)
