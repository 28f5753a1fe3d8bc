"""Three models in one worker, under a budget that the largest fills."""

import shutil

import pytest

from harness import speech_checkpoint
from harness.cluster import Cluster
from harness.waiting import until

BUDGET_MIB = 3.8
NO_PICTURE = {"width": None, "height": None, "num_inference_steps": None}
SPEECH = {"prompt": "The kite rose.", "max_new_tokens": 6, "voice": "eric", "seed": 1}
PICTURE = {"prompt": "a kite", "width": 64, "height": 64, "num_inference_steps": 2, "seed": 1}


@pytest.fixture(scope="module")
def folders(qwen_image, checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    shutil.copytree(qwen_image, root / "broken", ignore=shutil.ignore_patterns("*.safetensors"))
    speech = speech_checkpoint.make_checkpoint(root / "speech", "custom_voice")
    return {"draw": qwen_image, "broken": root / "broken", "both": checkpoint, "speech": speech}


@pytest.fixture(scope="module")
def studio(folders, tmp_path_factory):
    families = {"draw": "qwen-image", "broken": "qwen-image", "both": "qwen-image-2.1", "speech": "qwen3-tts"}
    models = ",".join(f"{name}={families[name]}:{folder}" for name, folder in folders.items())
    settings = {"memory_gib": BUDGET_MIB / 1024, "switch_wait_seconds": 0.3, "lease_seconds": 2}
    with Cluster(tmp_path_factory.mktemp("studio"), model=None, models=models, **settings) as cluster:
        cluster.start_api()
        cluster.worker = cluster.start_worker()
        yield cluster


def one_of_each(studio):
    return [
        studio.submit(model="draw", **PICTURE),
        studio.submit(model="both", **PICTURE),
        studio.submit(model="speech", **SPEECH, **NO_PICTURE),
    ]


def test_each_job_has_the_bytes_that_a_worker_of_its_own_gives(studio, folders):
    rounds = [[studio.finish(job) for job in one_of_each(studio)] for _ in range(2)]
    assert {event["model"] for event in studio.worker.events("Switched")} == {"draw", "both", "speech"}
    studio.worker.terminate()
    assert studio.worker.wait() == 0
    own = [
        studio.run("worker", models=None, memory_gib=None, model=folders[name], model_name=name)
        for name in ("draw", "both", "speech")
    ]
    rounds.append([studio.finish(job) for job in one_of_each(studio)])
    for worker in own:
        worker.terminate()
    studio.worker = studio.start_worker()
    for jobs in zip(*rounds, strict=True):
        assert len({job["output"][0]["sha256"] for job in jobs}) == 1


def test_a_model_that_cannot_load_is_reported(studio):
    assert [event["model"] for event in studio.worker.events("A model cannot be loaded")] == ["broken"]
    until(lambda: {each["model"] for each in studio.fleet()["workers"]} == {"draw", "both", "speech"})


def test_a_flood_for_one_model_does_not_starve_another_and_the_card_counts_once(studio):
    flood = [studio.submit(model="draw", num_inference_steps=30) for _ in range(30)]
    studio.until_step(flood[0])
    other = studio.submit(model="both")
    desired = {name: load["desired_workers"] for name, load in studio.fleet()["models"].items()}
    other = studio.finish(other)
    assert studio.get(flood[-1])["status"] == "queued"
    studio.cancel(*reversed(flood))
    assert desired.pop("draw") >= 1
    assert set(desired.values()) == {0}
    timings = other["timings"]
    assert timings["model_seconds"] >= 0.3
    parts = ("model_seconds", "steps_seconds", "other_jobs_seconds", "store_seconds")
    assert sum(timings[part] for part in parts) <= timings["run_seconds"]


def test_a_kill_among_switches_loses_nothing(studio):
    switches = len(studio.worker.events("Switched"))
    rounds = [one_of_each(studio) for _ in range(4)]
    until(lambda: len(studio.worker.events("Switched")) > switches)
    studio.worker.kill()
    assert any(studio.get(job)["status"] != "succeeded" for jobs in rounds for job in jobs)
    studio.worker = studio.start_worker()
    for jobs in zip(*rounds, strict=True):
        assert len({studio.finish(job)["output"][0]["sha256"] for job in jobs}) == 1


def test_doctor_checks_every_model_and_says_which_take_turns(studio):
    doctor = studio.run("doctor", memory_gib=1)
    assert doctor.wait() == 1
    assert doctor.log.count("its tokenizer works") == 4
    assert doctor.log.count("FAILED") == 1
    assert "draw and both stay resident together. draw and speech take turns." in doctor.log
