import json

from tests.cli.calls import inkmill


def test_status_shows_each_model_and_worker(service):
    [worker] = json.loads(inkmill(service, "status", "--json").out)["workers"]
    lines = inkmill(service, "status").out.splitlines()
    assert lines[1].split()[0] == "sandbox"
    assert lines[-1].split()[:2] == [worker["id"], "sandbox"]


def test_a_wrong_key_is_one_line_and_no_traceback(service):
    outcome = inkmill(service, "status", key="wrong")
    assert (outcome.code, outcome.err.count("\n"), "not valid" in outcome.err) == (1, 1, True)
