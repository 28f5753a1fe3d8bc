import signal
import sys

import pytest

from harness.ports import free_port
from inkmill.cli.supervisor import Supervisor
from inkmill.infra.errors import Misconfigured
from inkmill.infra.processes import Child
from inkmill.infra.settings import Settings

LISTEN = "import socket, time; server = socket.create_server(('127.0.0.1', {})); time.sleep(200)"
CRASH = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"


def test_a_worker_that_keeps_dying_as_it_loads_is_not_restarted_for_ever(monkeypatch):
    port = free_port()
    started = []

    def spawn(_, role, *flags):
        started.append(role)
        return Child([sys.executable, "-c", LISTEN.format(port) if role == "api" else CRASH])

    monkeypatch.setattr(Supervisor, "_spawn", spawn)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(Misconfigured, match="died 3 times before it was ready, last by SIGABRT"):
        Supervisor(Settings(port=port, inkmill_redis_url="redis://unused.invalid"), [None]).run(list)
    assert started == ["worker", "api", "worker", "worker"]
