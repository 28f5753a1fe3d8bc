"""The commands for groups, files, retries and usage."""

import csv
import json

from tests.cli.calls import QUICK_FLAGS, inkmill
from tests.pipeline.pictures.forms import SCENE, saved


def test_a_lot_is_made_retried_listed_closed_and_billed(service, tmp_path):
    key = service.create_key()

    def run(*words):
        outcome = inkmill(service, *words, key=key)
        assert outcome.code == 0, outcome.err
        return outcome.out.strip()

    (tmp_path / "a.png").write_bytes(saved(SCENE))
    link = run("files", "upload", tmp_path / "a.png")
    around = ("--group", "spring", "--destination", "shop/a.jpg", "-o", tmp_path, "--json")
    job = json.loads(run("generate", "make it blue", "--image", link, *around, *QUICK_FLAGS))
    assert (job["input"]["images"], job["output"][0]["key"].endswith("shop/a.jpg")) == ([link], True)
    [again] = json.loads(run("jobs", "retry", job["id"], "--json"))
    assert run("groups", "wait", "spring") == "Group spring (open): 2 succeeded."
    assert run("groups", "close", "spring") == "Group spring (ended): 2 succeeded."
    listed = run("jobs", "--group", "spring", "--created-after", job["created_at"], "--json")
    assert [each["id"] for each in json.loads(listed)] == [again["id"]]
    assert "webhook" in inkmill(service, "jobs", "webhook", job["id"], key=key).err

    [used] = csv.DictReader(run("usage", "--csv").splitlines())
    assert (used["owner"], used["jobs"]) == (json.loads(run("me", "--json"))["id"], "2")
    assert run("usage").splitlines()[-1].split()[:3] == ["total", "2", "2"]
    assert inkmill(service, "usage", "--from", "soon", key=key).code == 2
    run("jobs", "delete", job["id"], "--destinations")
    assert service.stored(f"{used['owner']}/shop/")
    assert run("groups", "delete", "spring", "--destinations") == "Deleted spring."
    assert not service.stored(f"{used['owner']}/shop/")
    run("files", "delete", link)
    assert inkmill(service, "files", "delete", link, key=key).code == 1
