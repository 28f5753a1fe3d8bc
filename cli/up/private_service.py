"""A throwaway `inkmill up`, for a command or a benchmark that needs a service of its own."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from inkmill.cli.up.processes import Tether
from inkmill.client import Client, InkmillError
from inkmill.infra.errors import Misconfigured

_THEIR_SETTINGS = ("INKMILL_", "REDIS_URL", "PORT")


@contextmanager
def private_service(*flags: str, ready: bool = True) -> Iterator[Client]:
    """Yield a client once a worker is ready, or with `ready=False` as soon as the API answers.

    The service shares no Redis, store or port with a real installation.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_THEIR_SETTINGS)}
    with tempfile.TemporaryDirectory() as data, Client(f"http://127.0.0.1:{port}", retry_seconds=0) as client:
        own = ("--data", data, "--port", str(port), "--log-level", "warning")
        command = [sys.executable, "-P", "-m", "inkmill.cli", "up", *own, *flags]
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as up:
            tether = Tether(up.pid)  # If the command is killed, its service must not keep the GPU.
            try:
                while not _answers(client, ready):
                    if up.poll() is not None:
                        raise Misconfigured(
                            f"The service ended with status {up.returncode} before it was ready."
                        )
                    time.sleep(0.2)
                yield client
            finally:
                up.terminate()
                tether.cut()


def _answers(client: Client, with_idle_worker: bool) -> bool:
    with suppress(InkmillError):
        workers = client.fleet()["workers"]
        return not with_idle_worker or any(worker["state"] == "idle" for worker in workers)
    return False
