"""Several models in one worker, under a budget that holds one at a time."""

import re
import shutil
import signal

import pytest

from harness import full_size, hunyuan_checkpoint
from harness import studio as models
from harness.cluster import Cluster, clean_environment
from harness.commands import INKMILL, connect, running
from harness.ports import free_port
from harness.waiting import until
from inkmill.cli.checks.sharing import Need, describe_sharing
from inkmill.pipeline import catalog
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Limits

BROKEN = {"no-weights": "qwen-image", "no-folder": "qwen-image"}
FAMILIES = models.FAMILIES | BROKEN | {"experts": "hunyuan-image-3.0"}
JOBS = models.JOBS | {"experts": models.JOBS["draw"] | {"bot_task": "vanilla"}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sound = models.make_checkpoints(root)
    shutil.copytree(sound["draw"], root / "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    experts = hunyuan_checkpoint.make_checkpoint(root / "experts", distilled=True)
    return {name: root / name for name in BROKEN} | {"experts": experts} | sound


@pytest.fixture(scope="module")
def studio(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("studio")
    settings = {"memory_gib": models.BUDGET_GIB, "switch_wait_seconds": 0.3, "lease_seconds": 2}
    settings["test_token_budget"] = 1  # No two pictures share a step.
    settings |= {"models": models.declared(folders, FAMILIES), "test_kill_in_switch": folder / "kill"}
    with Cluster(folder, model=None, **settings) as cluster:
        cluster.start_api()
        cluster.worker = cluster.start_worker()
        yield cluster


def digest_of(studio, job):
    return studio.finish(job)["output"][0]["sha256"]


def one_by_one(studio):
    return {name: digest_of(studio, studio.submit(model=name, **fields)) for name, fields in JOBS.items()}


def test_each_job_has_the_bytes_that_a_worker_of_its_own_gives(studio, folders):
    shared = one_by_one(studio)
    assert one_by_one(studio) == shared
    assert [event["model"] for event in studio.worker.events("Switched")][-len(JOBS) :] == list(JOBS)
    studio.worker.terminate()
    assert studio.worker.wait() == 0
    alone = {"models": None, "memory_gib": None}
    own = [studio.run("worker", model=folders[name], model_name=name, **alone) for name in JOBS]
    assert one_by_one(studio) == shared
    for worker in own:
        worker.terminate()
        worker.wait()
    studio.worker = studio.start_worker()


def test_a_model_that_cannot_load_is_reported_and_its_jobs_are_refused(studio):
    def states():
        return {worker["model"]: worker["state"] for worker in studio.fleet()["workers"]}

    until(lambda: states() == dict.fromkeys(JOBS, "idle") | dict.fromkeys(BROKEN, "failed"))
    assert {event["model"] for event in studio.worker.events("A model cannot be loaded")} == set(BROKEN)
    status = studio.run("status", f"--url={studio.url}")
    assert status.wait() == 0
    assert "no-folder failed to load: The model " in status.log
    assert ".safetensors" in status.log.partition("no-weights failed to load: ")[2].splitlines()[0]
    for name in BROKEN:
        body = {"model": name, "input": {"prompt": "a kite"}}
        until(lambda body=body: studio.http.post("/v1/jobs/check", json=body).is_error)
        assert studio.post(model=name).json()["error"]["code"] == "model_not_loaded"


def test_a_flood_for_one_model_does_not_starve_another_and_the_card_counts_once(studio):
    flood = [studio.submit(model="draw", num_inference_steps=30) for _ in range(30)]
    studio.until_step(flood[0])
    other = studio.submit(model="both")
    desired = {name: load["desired_workers"] for name, load in studio.fleet()["models"].items()}
    other = studio.finish(other)
    assert studio.get(flood[-1])["status"] == "queued"
    studio.cancel(*reversed(flood))
    assert desired.pop("no-weights") >= 1  # It is the first that the API could open.
    assert set(desired.values()) == {0}
    timings = other["timings"]
    assert timings["model_seconds"] >= 0.3
    parts = ("model_seconds", "steps_seconds", "other_jobs_seconds", "store_seconds")
    assert sum(timings[part] for part in parts) <= timings["run_seconds"]


def test_a_job_says_that_it_waits_for_its_model_and_an_outranked_one_stays_queued(studio, tmp_path):
    tally = tmp_path / "steps"
    drawing = studio.submit(model="draw", prompt=f"[count]{tally}")
    until(tally.exists)
    low = studio.submit(model="speech", priority="low", **JOBS["speech"])
    other = studio.submit(model="both")
    until(lambda: studio.get(other)["waiting_for_model"])
    until(lambda: {each["model"] for each in studio.fleet()["workers"] if each["resident"]} == {"draw"})
    assert not studio.get(drawing)["waiting_for_model"]
    assert studio.get(low)["status"] == "queued"
    tally.with_suffix(".go").touch()
    assert studio.finish(low)["started_at"] >= studio.finish(other)["started_at"]


def test_a_switch_does_not_wait_for_a_job_that_is_only_held_in_reserve(studio):
    slow = {"model": "draw", "priority": "low", "prompt": "[slow]", "num_inference_steps": 15}
    first, reserve = (studio.submit(**slow) for _ in range(2))
    until(lambda: studio.get(reserve)["status"] == "running")
    studio.until_step(first, 2)
    urgent = studio.finish(studio.submit(model="both", priority="high"))
    assert urgent["finished_at"] < studio.finish(reserve)["finished_at"]


def test_an_estimate_counts_the_queued_jobs_that_will_go_before_a_switch(folders, cluster, tmp_path):
    declared = models.declared({name: folders[name] for name in ("draw", "both")})
    cluster.settings |= {"model": None, "models": declared, "memory_gib": models.BUDGET_GIB}
    cluster.start_api()
    cluster.start_worker(switch_wait_seconds=10_000)
    cluster.submit(model="draw", prompt=f"[count]{tmp_path / 'steps'}")
    until((tmp_path / "steps").exists)
    for _ in range(20):
        cluster.submit(model="draw", num_inference_steps=200)
    other = cluster.submit(model="both")
    backlog_seconds = cluster.fleet()["models"]["draw"]["backlog_seconds"]
    until(lambda: cluster.get(other)["eta_seconds"] > 0.9 * backlog_seconds > 0)


def test_jobs_under_a_name_that_has_changed_are_listed_or_told_so(folders, cluster):
    cluster.settings |= {"model": None, "models": f"old=qwen-image:{folders['draw']},voice=qwen3-tts"}
    cluster.start_api()
    worker = cluster.start_worker(models=f"old=qwen-image:{folders['draw']}")
    worker.terminate()
    worker.wait()
    cluster.submit(model="old")
    speech = cluster.submit(model="voice", **JOBS["speech"])
    cluster.api.terminate()
    cluster.api.wait()
    cluster.settings["models"] = f"voice=qwen-image:{folders['draw']}"
    cluster.start_api()
    cluster.start_worker()
    assert cluster.finish(speech, "failed")["error"]["code"] == "wrong_model"
    assert cluster.fleet()["models"]["old"]["queued"] == 1


def test_a_kill_during_a_switch_loses_nothing(studio):
    wanted = one_by_one(studio)
    (studio.folder / "kill").touch()
    jobs = [studio.submit(model=name, **fields) for name, fields in [*JOBS.items()] * 2]
    assert studio.worker.wait() == -signal.SIGKILL
    studio.worker = studio.start_worker()
    assert [digest_of(studio, job) for job in jobs] == [wanted[job["model"]] for job in jobs]


def test_doctor_checks_every_model_and_says_which_take_turns(studio):
    doctor = studio.run("doctor")
    assert doctor.wait() == 1
    assert doctor.log.count("its tokenizer works") == len(FAMILIES) - 1
    assert doctor.log.count("FAILED") == len(BROKEN)
    assert "draw and speech take turns." in doctor.log
    assert "Not well: job (no-weights), model (no-folder)." in doctor.log


def test_up_names_a_model_that_it_cannot_serve_and_serves_the_other(folders, tmp_path):
    port = free_port()
    declared = models.declared({name: folders[name] for name in ("no-folder", "draw")}, FAMILIES)
    declared += f",wrong=qwen-image-edit:{folders['draw']},toy=sandbox"
    flags = ["--device=cpu", f"--port={port}", f"--data={tmp_path}/data", f"--models={declared}"]
    flags.append(f"--more-models=far=hunyuan-image-3.0:{tmp_path}/elsewhere")
    with running([INKMILL, "up", *flags], clean_environment(), tmp_path / "up.log") as up:
        http = connect(port, up)
        body = {"input": JOBS["draw"]}
        assert http.post("/v1/jobs", json=body).json()["error"]["code"] == "model_not_found"
        for name in ("draw", "toy"):
            job = http.post("/v1/jobs", json=body | {"model": name}, headers={"Prefer": "wait=120"}).json()
            assert job["status"] == "succeeded"
    log = (tmp_path / "up.log").read_text()
    assert "no-folder is not served: The model " in log
    assert "wrong is not served: In model_index.json" in log
    assert re.findall(r'Assuming .*"model": "(\w+)"', log) == ["far"]
    assert log.count("Assuming") == 1
    assert re.search("starts no worker for far.*--models", log)


@pytest.mark.parametrize(
    ("card_gib", "options", "finding"),
    [
        (79, {}, "They do not all fit at once. draw and edit stay resident together, if the encoders"),
        (139, {}, "draw, edit and speech stay resident together."),
        (44, {}, "They do not all fit at once. draw and edit take turns. draw and speech take turns."),
        (44, {"precision": "int8", "offload": True}, "draw, edit and speech stay resident together, if"),
        (
            23,
            {"precision": "int8", "offload": True},
            "They do not all fit at once. draw and edit take turns.",
        ),
    ],
)
def test_at_full_size_the_estimate_is_that_of_the_readme(card_gib, options, finding):
    needs = {}
    for name, family in {"draw": "qwen-image", "edit": "qwen-image-edit"}.items():
        model = catalog.open_model(str(full_size.configuration(family)), None, Limits())
        needs[name] = Need.of(model, EngineOptions(**options))
    needs["speech"] = Need.of(catalog.find_family("qwen3-tts")("any", None, Limits(), None), EngineOptions())
    assert describe_sharing(needs, card_gib * 2**30).startswith(finding)
