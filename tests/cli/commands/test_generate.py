import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from PIL import Image

from harness.ports import free_port
from harness.waiting import until
from tests.cli.calls import QUICK_FLAGS, inkmill


def newest(service):
    return service.http.get("/v1/jobs?limit=1").json()["data"]


def test_a_picture_is_made_and_then_edited(service, tmp_path):
    made = inkmill(service, "generate", "--seed", 7, "a red star", "-o", tmp_path / "a.png", *QUICK_FLAGS)
    assert (made.code, made.out) == (0, f"{tmp_path}/a.png\n")
    expected = service.download(service.finish(service.submit(prompt="a red star", seed=7)))
    assert (tmp_path / "a.png").read_bytes() == expected

    flags = ("--image", tmp_path / "a.png") * 2 + (
        "-n",
        2,
        "--width",
        70,
        "--num-inference-steps",
        1,
        "--json",
        "--format",
        "jpg",
    )
    edit = inkmill(service, "generate", "make it blue", "-o", tmp_path / "new/b.JPG", *flags)
    assert len(json.loads(edit.out)["input"]["images"]) == 2
    assert json.loads(edit.out)["output"][0]["width"] == 70
    assert [Image.open(tmp_path / "new" / name).format for name in ("b.JPG", "b-2.JPG")] == ["JPEG"] * 2


def test_it_stands_in_a_pipe(service, tmp_path):
    def through(data, *flags):
        words = ("generate", "-", "-o", "-", *QUICK_FLAGS, "--url", service.url, "--api-key", service.key)
        command = (sys.executable, "-m", "inkmill.cli", *words, *flags)
        return subprocess.run(command, input=data, capture_output=True, cwd=tmp_path, check=False)

    made = through("café\r\n".encode("utf-16"))
    [job] = newest(service)
    assert (job["input"]["prompt"], made.stdout) == ("café", service.download(job))
    refused = through(b"un caf\xe9")
    assert (refused.returncode, b"--encoding cp1252" in refused.stderr) == (2, True)
    assert newest(service)[0]["id"] == job["id"]
    through(b"un caf\xe9", "--encoding", "cp1252")
    assert (newest(service)[0]["input"]["prompt"], list(tmp_path.iterdir())) == ("un café", [])


@pytest.mark.parametrize("words", [("generate", "a kite"), ("batch", "a.csv"), ("jobs", "show", "job_1")])
def test_a_bucket_is_not_taken_for_a_local_folder(service, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    outcome = inkmill(service, *words, "-o", "s3://bucket/x")
    assert (outcome.code, "a path on this machine" in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


def test_help_lists_every_field_that_the_model_offers(service):
    fields = service.http.get("/v1/models").json()["data"][0]["input_schema"]["properties"]
    text = inkmill(service, "generate", "--help").out
    offered = {name for name in fields if "x-unavailable" not in fields[name]}
    assert {name for name in fields if f"--{name.replace('_', '-')} " in text} - {"output"} == offered - {
        "prompt"
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("-o", "a.gif"), "the formats are png, webp, jpeg"),
        (("-o", "a.png", "--format", "jpeg"), "output_format is jpeg"),
        (("-o", f"{__file__}/a.png"), "cannot be written"),
        (("-o", "-", "-n", 2), "one file to a pipe"),
        (("--image", "missing.png"), "no such file"),
        (("--seed", "many"), "whole number"),
        (("--steps", 999), "num_inference_steps is 999"),
        (("--model", "flux"), "The service has: sandbox"),
    ],
)
def test_a_mistake_is_named_and_costs_nothing(service, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    before = [job["id"] for job in newest(service)]
    outcome = inkmill(service, "generate", "a red star", *flags)
    assert (outcome.code, words in outcome.err) == (2, True), outcome.err
    assert [job["id"] for job in newest(service)] == before


def test_a_failed_job_and_an_absent_service_exit_with_the_reason(service, tmp_path, monkeypatch):
    failed = inkmill(service, "generate", "[refuse]", "-o", tmp_path / "a.png", *QUICK_FLAGS)
    assert (failed.code, "NaN" in failed.err, list(tmp_path.iterdir())) == (1, True, [])
    absent = inkmill(SimpleNamespace(url=f"http://127.0.0.1:{free_port()}", key="k"), "generate", "a star")
    assert (absent.code, "inkmill up" in absent.err) == (1, True)


def test_it_shows_its_place_in_the_queue_and_ctrl_c_cancels(cluster, tmp_path):
    cluster.start_api()
    cluster.submit()
    command = cluster.run("generate", "a red star", "-o", str(tmp_path / "a.png"), url=cluster.url)
    until(lambda: "Queued, 1 ahead, waiting for a worker" in command.log)
    command.signal(signal.SIGINT)
    assert command.wait() == 130
    assert [(job["input"]["prompt"], job["status"]) for job in newest(cluster)] == [
        ("a red star", "canceled")
    ]


def test_warnings_that_come_after_submission_are_printed_too(service, tmp_path):
    # A job that waits for another is planned, and so warned about, only when that one has ended.
    parent = service.submit(prompt="[slow]", num_inference_steps=10)
    flags = ("--image", f"job:{parent['id']}", "--output-quality", 50, "--json", *QUICK_FLAGS)
    made = inkmill(service, "generate", "make it blue", "-o", tmp_path / "a.png", *flags)
    warnings = json.loads(made.out)["warnings"]
    assert warnings
    assert [made.err.count(warning) for warning in warnings] == [1] * len(warnings)
