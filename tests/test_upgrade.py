"""The data that each release leaves opens whole, and its jobs keep their meaning."""

import asyncio
import base64
import io
import itertools
import json
import re
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from PIL import Image, ImageDraw

from harness.cluster import QUICK, clean_environment
from harness.commands import INKMILL, ROOT, connect, running
from harness.ports import free_port
from harness.receiver import Answer
from harness.release import RELEASES, released_code
from harness.waiting import until
from inkmill.cli.commands.migrate import migrate
from inkmill.infra.errors import Misconfigured
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.migrations import format_2, runner
from inkmill.infra.redis.migrations.step import Context
from inkmill.infra.settings import Settings

FIRST, SECOND = RELEASES


def inline(colour, hole=None):
    image = Image.new("RGBA", (96, 64), colour)
    if hole:
        image.paste(hole, (8, 8, 48, 40))
    image.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


PHOTO = {"images": [inline("green")], "width": None, "height": None}
# Each would make another picture under today's defaults.
INPUTS = [
    {"seed": 1},
    {"seed": 2, "true_cfg_scale": 4},
    {"seed": 3, "negative_prompt": ""},
    {"seed": 4, "width": 70},
    {"seed": 5, **PHOTO},
    {"seed": 6, **PHOTO, "mask": inline("red", hole=(0, 0, 0, 0))},
]
SLOW = {"seed": 7, "num_inference_steps": 150}


def edits_of(job):
    edit = {"images": [f"job:{job['id']}"], "seed": 1, "width": 70}
    return [edit | {"true_cfg_scale": 4}, edit | {"negative_prompt": "blue"}]


def pixels(cluster, job):
    """The six pixels inside a mask's edge are left out, since an edit is now blended there with no ring."""
    image = Image.open(io.BytesIO(cluster.download(job))).convert("RGBA")
    if job["input"]["mask"]:
        ImageDraw.Draw(image).rectangle((8, 8, 47, 39), outline="black", width=6)
    return image.size, image.tobytes()


def migrate_dying_again_and_again(cluster, monkeypatch):
    """A run dies one script later than the last, or after a step's first. Returns those steps."""
    monkeypatch.setattr(format_2, "_BATCH", 3)
    script = Context.script
    stages = set()

    async def mortal(context, name, /, **arguments):
        reply = await script(context, name, **arguments)
        if name.startswith(("migrations/", "save_key")) and (
            context.stage not in stages or not next(calls_left)
        ):
            stages.add(context.stage)
            raise InterruptedError
        return reply

    monkeypatch.setattr(Context, "script", mortal)
    settings = Settings(model="sandbox", store=str(cluster.settings["store"]), redis_url=cluster.redis.url)
    for lifetime in itertools.count():
        calls_left = itertools.count(lifetime, -1)
        with suppress(InterruptedError):
            migrate(settings, cluster.redis.url)
            break
        with pytest.raises(Misconfigured, match="inkmill migrate"):
            asyncio.run(Database(cluster.redis.url).check())
    return stages


def move_to_another_port(cluster):
    cluster.port = cluster.settings["port"] = free_port()
    cluster.url = cluster.http.base_url = f"http://127.0.0.1:{cluster.port}"


def resume_a_check_of_the_pair(cluster):
    """As an old API does that was paused just after it had verified its store, and before it marked it."""
    program = """
import asyncio
from unittest.mock import AsyncMock
from inkmill.infra.database import Database
from inkmill.infra.installation import Installation
from inkmill.infra.settings import Settings
from inkmill.infra.store import open_store

settings = Settings()
installation = Installation(Database(settings.redis_url.get_secret_value()), open_store(settings), None)
installation.verify = AsyncMock(return_value=True)
asyncio.run(installation.join(may_found=False))
"""
    environment = cluster.environment() | {"PYTHONPATH": str(released_code(SECOND))}
    command = [sys.executable, "-P", "-c", program]
    resumed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "UnicodeDecodeError" in resumed.stderr, resumed.stderr


@pytest.mark.parametrize("store", ["folder", "s3"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_fleets_data_opens_whole_and_its_paused_processes_harm_nothing(
    cluster, release, store, request, monkeypatch
):
    if store == "s3":
        cluster.use_s3(request.getfixturevalue("s3"))
    cluster.settings |= {"lease_seconds": 600, "sweep_seconds": 1}
    old_worker = cluster.run("worker", release=release)
    creating = cluster.run("keys", "create", "a shop", release=release)
    old_api = cluster.start_api(release=release)
    assert creating.wait() == 0
    key = creating.log.split()[-1]
    operator, cluster.http = cluster.http, cluster.client(key)

    hook = cluster.receiver.serve("/hook", Answer(500))
    ended = [cluster.submit(**fields, webhook=hook) for fields in [*INPUTS, SLOW]]
    if release == SECOND:
        pairs = [cluster.finish(cluster.submit(destination="b.png", n=2, seed=seed)) for seed in (1, 2)]
        cluster.finish(ended[0])
        ended += [cluster.submit(**fields) for fields in edits_of(ended[0])]
    ended = [cluster.finish(job, seconds=110) for job in ended]
    pictures = [pixels(cluster, job) for job in ended]
    until(lambda: not any(worker["jobs"] for worker in operator.get("/v1/fleet").json()["workers"]))
    in_hand = cluster.submit(**SLOW)
    until(lambda: cluster.get(in_hand)["status"] == "running")
    old_worker.pause()
    twins = [*(cluster.submit(**fields) for fields in INPUTS), in_hand]
    cluster.cancel(canceled := cluster.submit())
    assert cluster.get(in_hand)["status"] == "running"
    if release == SECOND:
        twins += [cluster.submit(**fields, group="lot") for fields in edits_of(twins[0])]
        upload = cluster.http.post("/v1/files", files={"file": base64.b64decode(inline("green"))}).json()
        placed = cluster.submit(**INPUTS[4] | {"images": [f"file:{upload['id']}"]}, destination="a.png")
        cluster.cancel(cluster.submit(group="over"))
        for name in ("lot", "over"):
            cluster.http.post(f"/v1/groups/{name}/close", json={"webhook": hook}).raise_for_status()
    old_client = cluster.client(cluster.key)
    move_to_another_port(cluster)

    procfile = dict(line.split(": ") for line in (ROOT / "Procfile").read_text().splitlines())
    command = procfile["release"].split()[1:]
    for words, advice in ((command, "Stop them all"), (["api"], "inkmill migrate")):
        refused = cluster.run(*words)
        assert (refused.wait(), advice in refused.log) == (2, True)
    old_api.pause()
    if store == "folder":
        cluster.redis.client.hset("inkmill:installation", "reaped_at", 0)
        assert migrate_dying_again_and_again(cluster, monkeypatch) == runner.stages().keys()
    assert cluster.run(*command).wait() == 0
    private = cluster.stored("inputs/") + cluster.stored("uploads/")
    assert private
    assert all(re.search("[/-][0-9a-f]{32}$", key) for key in private)

    if release == SECOND:
        resume_a_check_of_the_pair(cluster)
    too_late = cluster.run("api", release=release, port=free_port())
    old_api.resume()
    old_worker.resume()
    assert old_client.post("/v1/jobs", json={"input": QUICK}).is_server_error
    assert not old_client.post("/v1/files", files={"file": b"a picture"}).is_success
    assert old_client.delete(f"/v1/jobs/{ended[0]['id']}").is_server_error
    assert (too_late.wait(), "holds format 2" in too_late.log) == (2, True)

    heard = len(cluster.receiver.calls)
    cluster.receiver.serve("/hook", Answer(200))
    cluster.start_api()
    assert [cluster.get(job)["queue_position"] for job in twins[: len(INPUTS) + 1]] == [1, 2, 3, 4, 5, 6, 0]
    cluster.start_worker()
    retried = [cluster.http.post(f"/v1/jobs/{job['id']}/retry").json() for job in ended[: len(INPUTS)]]
    reused = cluster.submit(**cluster.get(ended[1])["input"])
    again = [cluster.finish(job) for job in [*twins, *retried, reused]]
    originals = [*ended, *ended[: len(INPUTS)], ended[1]]
    assert [pixels(cluster, job) for job in ended] == pictures
    assert [pixels(cluster, job) for job in again] == [pictures[ended.index(job)] for job in originals]
    if release == SECOND:
        digests = [
            [job["output"][0]["sha256"] for job in jobs if not job["input"]["mask"]]
            for jobs in (again, originals)
        ]
        assert digests[0] == digests[1]
    assert {job["attempts"] for job in again} == {1}
    assert cluster.get(canceled)["status"] == "canceled"
    for job in ended:
        now = cluster.get(job)
        assert (now["finished_at"], now["gpu_seconds"]) == (job["finished_at"], job["run"]["gpu_seconds"])
        if job["webhook"]:
            until(lambda job=job: cluster.get(job)["webhook"]["status"] == "delivered", 120)

    if release == SECOND:
        assert cluster.finish(placed)["output"][0]["key"].endswith("/a.png")
        assert pixels(cluster, placed) == pictures[4]
        from_upload = cluster.post(images=[f"file:{upload['id']}"])
        assert from_upload.status_code == 202
        again.append(cluster.finish(from_upload.json()))
        for name, counts in (("lot", (2, 0)), ("over", (0, 1))):
            path = f"/v1/groups/{name}"
            until(lambda path=path: cluster.http.get(path).json()["webhook"]["status"] == "delivered", 120)
            group = cluster.http.get(path).json()
            assert (group["counts"]["succeeded"], group["counts"]["canceled"]) == counts
    assert len(cluster.receiver.calls) > heard
    jobs = cluster.http.get("/v1/jobs?limit=100").json()["data"]
    usage = cluster.http.get("/v1/usage").json()["data"]
    assert len(jobs) == len(ended) + len(again) + (5 if release == SECOND else 1)
    assert sum(row["jobs"] for row in usage) == len(jobs)
    with cluster.client(cluster.key) as boss:
        [listed] = boss.get("/v1/keys").json()["data"]
        assert listed["max_stored_bytes"] == 20 * 10**9
        for owner in ("*", "a shop"):
            everyone = boss.get("/v1/jobs", params={"owner": owner, "limit": 100}).json()["data"]
            assert [job["id"] for job in everyone] == [job["id"] for job in jobs]
    assert not cluster.redis.client.keys("*:booked:*")
    if store == "folder":
        files = cluster.stored("inputs/") + cluster.stored("uploads/")
        held = sum((cluster.settings["store"] / key).stat().st_size for key in files)
        assert int(cluster.redis.client.hget(f"inkmill:2:stored:{listed['id']}", "files")) == held
    spent = sum(job["gpu_seconds"] for job in jobs)
    assert sum(row["gpu_seconds"] for row in usage) == pytest.approx(spent, abs=0.01)
    for job, left in zip(pairs, (2, 0), strict=True) if release == SECOND else ():
        assert cluster.get(job)["output"][1]["key"] == job["output"][1]["key"]
        cluster.http.delete(f"/v1/jobs/{job['id']}?destinations=true").raise_for_status()
        assert len(cluster.stored(f"destinations/{job['owner']}/b")) == left


def test_jobs_of_other_families_keep_the_defaults_that_they_were_submitted_under(cluster, tmp_path):
    models = "h=hunyuan-image-3.0, o=openai-image:any, e=qwen-image-edit"
    old_api = cluster.start_api(release=SECOND, more_models=models)
    parent = cluster.submit(model="sandbox")
    planned = {"images": [inline("green")], "num_inference_steps": None}
    chained = planned | {"images": [f"job:{parent['id']}"]}
    cases = [
        ({"model": "e", **planned}, {"true_cfg_scale": 1, "num_inference_steps": 50}),
        ({"model": "e", **planned, "negative_prompt": ""}, {"true_cfg_scale": 4}),
        ({"model": "e", **planned, "resolution": 512}, {"true_cfg_scale": 1}),
        ({"model": "e", **chained}, {"true_cfg_scale": 1, "num_inference_steps": 50}),
        ({"model": "e", **chained, "negative_prompt": "a"}, {"true_cfg_scale": 4}),
        ({"model": "h", **planned}, {"guidance_scale": 5}),
        ({"model": "h", **chained}, {"guidance_scale": 5}),
        ({"model": "h", **planned, "output": "text"}, {"temperature": 0}),
        ({"model": "h", **chained, "output": "text"}, {"temperature": 0}),
        ({"model": "o", **planned, "true_cfg_scale": 3}, {"true_cfg_scale": 1}),
        ({"model": "o", **chained, "true_cfg_scale": 3}, {"true_cfg_scale": 1}),
        ({"model": "o", **planned}, {"true_cfg_scale": None}),
        ({"model": "o", **planned, "exact_size": True}, {"exact_size": True}),
    ]
    jobs = [cluster.submit(**fields) for fields, _ in cases]
    old_api.kill()

    for settings, advice in (({"store": tmp_path}, "--adopt-store"), ({}, "--more-models")):
        refused = cluster.run("migrate", **settings)
        assert (refused.wait(), advice in refused.log) == (2, True)
    assert cluster.run("migrate", more_models=models).wait() == 0
    cluster.start_api(more_models=models)
    for job, (_, expected) in zip(jobs, cases, strict=True):
        assert cluster.get(job)["input"].items() >= ({"exact_size": False} | expected).items()
    assert cluster.redis.client.zrange("inkmill:2:line:e:normal:native", 0, -1) == [jobs[2]["id"].encode()]


def test_a_running_api_changes_nothing_in_a_redis_that_was_restored_to_format_1(cluster):
    cluster.start_api()
    cluster.redis.client.hset("inkmill:installation", "format", 1)
    assert cluster.post().status_code == 503
    assert not cluster.redis.client.keys("*job*")
    until(lambda: "inkmill migrate" in cluster.api.log)


def test_up_migrates_its_data_folder_by_itself(tmp_path):
    port = free_port()
    data = tmp_path / "data"
    flags = ["--model=sandbox", "--device=cpu", f"--port={port}", f"--data={data}"]
    released = clean_environment() | {"PYTHONPATH": str(released_code(FIRST))}
    create = [INKMILL, "keys", "create", "a shop", f"--data={data}"]
    key = subprocess.check_output(create, env=released, text=True).strip()
    with running([INKMILL, "up", *flags], released, tmp_path / "old.log") as up:
        http = connect(port, up, key)
        assert http.get("/v1/me").status_code == 404, "this is not the first release"
        done = http.post("/v1/jobs", json={"input": QUICK}, headers={"Prefer": "wait=150"}).json()
        picture = http.get(done["output"][0]["url"]).content
        [worker] = [child for child in psutil.Process(up.pid).children() if "worker" in child.cmdline()]
        worker.suspend()
        edit = {"input": QUICK | {"images": [f"job:{done['id']}"]}}
        waiting = [http.post("/v1/jobs", json=edit).json() for _ in range(3)]
        worker.kill()
    kept_for_ever = data / f"store/outputs/job_{'0' * 28}/a-0.png"
    kept_for_ever.parent.mkdir()
    kept_for_ever.touch()

    flags += ["--sweep-seconds=0.2", "--image-retention-seconds=forever"]
    with running([INKMILL, "up", *flags], clean_environment(), tmp_path / "new.log") as up:
        http = connect(port, up, key)
        for job in waiting:
            assert http.get(f"/v1/jobs/{job['id']}?wait=150").json()["status"] == "succeeded"
        assert http.get(done["output"][0]["url"]).content == picture
        kept = done["input"] | {"true_cfg_scale": 1, "exact_size": False}
        assert http.get(f"/v1/jobs/{done['id']}").json()["input"].items() >= kept.items()
        assert http.get("/v1/usage").json()["data"][0]["jobs"] == 4
    assert kept_for_ever.exists()
    assert json.loads((data / "inkmill.json").read_text()) == {"format": 2}
