import json

from tests.cli.calls import inkmill


def test_jobs_are_listed_shown_saved_and_deleted(service, tmp_path):
    job = service.finish(service.submit(prompt="a \x1b[2Jred\nst\u200car"))
    header, row = inkmill(service, "jobs", "--limit", 1).out.splitlines()
    assert (header.split()[0], row.split()[:2]) == ("id", [job["id"], "succeeded"])
    assert row.endswith("a  [2Jred st\u200car")
    listed = json.loads(inkmill(service, "jobs", "list", "--status", "succeeded", "--json").out)
    assert listed[0]["input"] == job["input"]

    assert (
        str(job["input"]["seed"]) in inkmill(service, "jobs", "show", job["id"], "-o", tmp_path / "a.png").out
    )
    assert (tmp_path / "a.png").read_bytes() == service.download(job)
    assert inkmill(service, "jobs", "delete", job["id"]).code == 0
    gone = inkmill(service, "jobs", "show", job["id"])
    assert (gone.code, "There is no job" in gone.err) == (1, True)


def test_a_job_is_canceled(service):
    job = service.submit(prompt="[slow]", num_inference_steps=200)
    assert json.loads(inkmill(service, "jobs", "cancel", job["id"], "--json").out)[0]["status"] == "canceled"
    assert service.get(job)["status"] == "canceled"


def test_an_output_is_not_saved_under_another_formats_extension(service, tmp_path):
    job = service.finish(service.submit())
    for name in ("a.jpg", "a.GIF", "a.wav", "a.txt"):
        refused = inkmill(service, "jobs", "show", job["id"], "-o", tmp_path / name)
        assert (refused.code, "Save it as a.png" in refused.err) == (1, True)
    assert not list(tmp_path.iterdir())
    job = service.finish(service.submit(output_format="jpeg"))
    for name in ("a.JPG", "a.jpeg", "a.bin"):
        inkmill(service, "jobs", "show", job["id"], "-o", tmp_path / name)
        assert (tmp_path / name).read_bytes() == service.download(job)
