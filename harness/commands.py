"""`inkmill` as a user runs it: a fresh interpreter, with nothing imported beforehand."""

import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from harness.cluster import QUICK
from harness.waiting import until
from inkmill.cli.up.processes import Child

ROOT = Path(__file__).parents[1]
INKMILL = Path(sys.executable).with_name("inkmill")


@contextmanager
def running(command, environment, log_path):
    with log_path.open("wb") as output:
        child = Child(command, environment=environment, output=output, folder=log_path.parent)
    try:
        yield child
    finally:
        child.stop(20)
        print(log_path.read_text())


def connect(port, child, key=None):
    """Wait until the API that `child` is starting is ready, and return a client for it."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=200, trust_env=False)

    def ready():
        assert child.exit_code() is None
        with suppress(httpx.TransportError):
            return http.get("/readyz").is_success

    until(ready, 90)
    return http


def draw(http):
    """Make one picture, and return its bytes."""
    job = http.post("/v1/jobs", json={"input": QUICK}, headers={"Prefer": "wait=150"}).json()
    assert job["status"] == "succeeded", job
    return httpx.get(job["output"][0]["url"], trust_env=False).raise_for_status().content
