import os
import re
import signal
import subprocess
from contextlib import suppress

import psutil

from harness.cluster import QUICK, clean_environment
from harness.commands import INKMILL, connect, running
from harness.ports import free_port
from harness.waiting import until


def inkmill(*words):
    return subprocess.run(
        [INKMILL, *words], env=clean_environment(), capture_output=True, text=True, timeout=90
    )


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_up_restarts_its_worker_leaves_nothing_when_killed_and_keeps_its_jobs(tmp_path):
    port, log = free_port(), tmp_path / "up.log"
    data = f"--data={tmp_path / ('a folder whose path is too long for a socket, ' * 3)}"
    key = inkmill("keys", "create", "made before the first start", data).stdout.strip()
    command = [INKMILL, "up", "--device=cpu", f"--port={port}", data]

    with running(command, clean_environment(), log) as up:
        http = connect(port, up, key)
        job = http.post("/v1/jobs", json={"input": QUICK}).json()
        family = lambda: psutil.Process(up.pid).children()  # noqa: E731

        def workers():
            with suppress(psutil.NoSuchProcess):
                return [child for child in family() if "worker" in child.cmdline()]

        [first] = until(workers)
        first.kill()
        until(lambda: workers() not in (None, [], [first]))
        second = inkmill("up", "--device=cpu", f"--port={free_port()}", data)
        assert (second.returncode, "Another `inkmill up`" in second.stderr) == (2, True)
        children = family()
        os.killpg(up.pid, signal.SIGKILL)
        until(lambda: not any(map(alive, children)))
    assert "serves sandbox" in log.read_text()

    with running([*command, "--workers=0"], clean_environment(), log) as up:
        assert connect(port, up, key).get(f"/v1/jobs/{job['id']}").json()["input"] == job["input"]
        os.kill(up.pid, signal.SIGINT)
        assert up.wait(20) == 0


def test_up_stops_with_the_reason_when_a_restart_would_not_help(tmp_path):
    data = tmp_path / "data"
    done = inkmill("up", "--device=cpu", "--host=0.0.0.0", f"--port={free_port()}", f"--data={data}")
    assert not data.exists()
    assert (done.returncode, "no API key exists" in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        False,
    )


def test_with_its_drawing_model_failed_the_banner_and_refusals_name_the_right_models(tmp_path):
    port, log = free_port(), tmp_path / "up.log"
    models = (
        f"draw=qwen-image:{tmp_path / 'absent'}",
        "edit=qwen-image-edit:Qwen/Qwen-Image-Edit-2511",
        "speech=qwen3-tts:Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice",
    )
    flags = ["--workers=0", f"--models={','.join(models)}", f"--port={port}", f"--data={tmp_path / 'data'}"]
    with running([INKMILL, "up", *flags], clean_environment(), log) as up:
        http = connect(port, up)
        sample = until(lambda: re.search("-d '(.*)'", log.read_text()))[1]
        assert http.post("/v1/jobs", content=sample).json()["model"] == "speech"
        assert http.post("/v1/images/generations", json={"prompt": "a"}).json()["error"]["message"] == (
            "images is required. The request went to the model edit. The model draw failed to load."
        )
