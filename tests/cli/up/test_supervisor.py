import signal
import socket
import sys

import pytest

from harness.ports import free_port
from inkmill.cli.up.processes import Child
from inkmill.cli.up.supervisor import Announcement, Supervisor
from inkmill.infra.errors import Misconfigured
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
    supervisor = Supervisor(Settings(port=port, inkmill_redis_url="redis://unused.invalid"), [None])
    with pytest.raises(Misconfigured, match="died 3 times before it was ready, last by SIGABRT"):
        supervisor.run(lambda url: None, lambda: Announcement("sandbox", []))
    assert started == ["worker", "api", "worker", "worker"]


@pytest.mark.parametrize("refusal", ["is in use", "no such model"])
@pytest.mark.parametrize("was_there", [False, True])
def test_a_refused_start_removes_only_a_data_folder_that_it_made(monkeypatch, tmp_path, refusal, was_there):
    def refuse():
        raise Misconfigured("There is no such model.")

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    data = tmp_path / "data"
    if was_there:
        data.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as neighbour:
        port = neighbour.getsockname()[1] if refusal == "is in use" else free_port()
        with pytest.raises(Misconfigured, match=refusal):
            Supervisor(Settings(port=port, data=data), []).run(lambda url: None, refuse)
    assert data.exists() == was_there
