"""The first release's processes beside today's, in either order, and the data that they leave."""

import subprocess

import psutil
import pytest

from harness.cluster import QUICK, clean_environment
from harness.commands import INKMILL, connect, running
from harness.ports import free_port
from harness.release import released_code
from harness.waiting import until

WITH_NEW_FIELDS = ({"group": "lot"}, {"destination": "a.png"}, {"exact_size": True, "width": 70})


def test_a_mixed_fleet_fails_nothing_and_a_job_with_a_new_field_waits_for_a_new_worker(cluster):
    old_worker = cluster.run("worker", released=True)
    cluster.start_api(released=True)
    assert cluster.http.get("/v1/me").status_code == 404, "this is not the first release"
    hook = {"webhook": cluster.receiver.url}

    # Workers first: a new one runs what the old API accepts.
    new_worker = cluster.start_worker()
    old_worker.pause()
    jobs = [cluster.finish(cluster.submit(**hook))]
    new_worker.terminate()
    new_worker.wait()
    jobs.append(cluster.submit(images=[f"job:{jobs[0]['id']}"], **hook))

    # APIs first: the old worker runs what a new API accepts, but for the jobs that it would get wrong.
    old_api = cluster.client(cluster.key)
    cluster.port = cluster.settings["port"] = free_port()
    cluster.url = cluster.http.base_url = f"http://127.0.0.1:{cluster.port}"
    cluster.start_api()
    special = [cluster.submit(**fields, **hook) for fields in WITH_NEW_FIELDS]
    plain = cluster.submit(**hook)
    jobs += [plain, cluster.submit(images=[f"job:{plain['id']}"], **hook)]
    old_worker.resume()
    for job in jobs:
        cluster.finish(job)
    assert len(old_worker.events("Job claimed")) == 3
    for job in special:
        assert (cluster.get(job)["status"], cluster.get(job)["waiting_for_worker"]) == ("queued", True)

    # What the old API ends, or even erases, still counts in its group and fails what waits for it.
    doomed = [cluster.submit(group="lot") for _ in range(2)]
    orphans = [cluster.submit(images=[f"job:{job['id']}"]) for job in doomed]
    old_api.post(f"/v1/jobs/{doomed[0]['id']}/cancel").raise_for_status()
    cluster.api.pause()
    old_api.delete(f"/v1/jobs/{doomed[1]['id']}").raise_for_status()
    cluster.api.resume()
    for job in orphans:
        assert cluster.finish(job, "failed")["error"]["code"] == "dependency_failed"

    cluster.start_worker()
    jobs = [cluster.finish(job) for job in jobs + special]
    for job in jobs:
        assert old_api.get(f"/v1/jobs/{job['id']}").json()["status"] == "succeeded"
        until(lambda job=job: cluster.receiver.webhooks(job["id"]))
    group = cluster.http.post("/v1/groups/lot/close").json()
    assert (group["ended"], group["counts"]["succeeded"], group["counts"]["canceled"]) == (True, 1, 2)
    [usage] = cluster.http.get("/v1/usage").json()["data"]
    assert usage["outputs"] == len(jobs)
    assert usage["gpu_seconds"] == pytest.approx(sum(job["gpu_seconds"] for job in jobs), abs=1e-3)


def test_the_releases_data_folder_opens_whole(tmp_path):
    port = free_port()
    data = tmp_path / "data"
    flags = ["--model=sandbox", "--device=cpu", f"--port={port}", f"--data={data}"]
    released = clean_environment() | {"PYTHONPATH": str(released_code())}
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
        assert http.get(f"/v1/jobs/{done['id']}").json()["input"] == done["input"]
        assert http.get("/v1/usage").json()["data"][0]["jobs"] == 4
    assert kept_for_ever.exists()
