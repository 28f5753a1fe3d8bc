import pytest

from inkmill.infra.queue.fleet import WorkerState
from inkmill.worker.health import Probes


@pytest.mark.parametrize(
    ("state", "loop_stopped", "alive", "ready"),
    [
        ("loading", True, 200, 503),
        ("busy", False, 200, 200),
        ("busy", True, 503, 503),
        ("draining", False, 200, 503),
        ("hung", False, 503, 503),
    ],
)
def test_only_a_hung_worker_fails_its_liveness_probe(state, loop_stopped, alive, ready):
    probes = Probes(lambda: WorkerState(state), hang_seconds=0 if loop_stopped else 600)
    assert (probes.answer("/healthz")[0], probes.answer("/readyz")[0]) == (alive, ready)
