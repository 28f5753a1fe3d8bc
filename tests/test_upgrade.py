"""The data that a release leaves opens whole."""

import subprocess

import psutil

from harness.cluster import QUICK, clean_environment
from harness.commands import INKMILL, connect, running
from harness.ports import free_port
from harness.release import released_code


def test_the_releases_data_folder_opens_whole(tmp_path):
    port = free_port()
    data = tmp_path / "data"
    flags = ["--model=sandbox", "--device=cpu", f"--port={port}", f"--data={data}"]
    released = clean_environment() | {"PYTHONPATH": str(released_code("795f4e7"))}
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
