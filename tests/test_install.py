"""Installs the project as a user does: outside the checkout, with no extras, in pip's versions."""

import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import psutil
import pytest

from harness import random_qwen_image, small_checkpoint, speech_checkpoint
from harness.cluster import QUICK, clean_environment
from harness.commands import ROOT, connect, draw, running
from harness.ports import free_port
from inkmill.client.version import VERSION

SHARED = ("torch", "triton", "nvidia-", "cuda-")  # Several GB, which are not downloaded again.
RUN_EACH_FAMILY = """
import sys
from importlib.util import find_spec
from PIL import Image
import inkmill.pipeline

assert not find_spec("transformers") and not find_spec("diffusers")
for folder in sys.argv[1:]:
    pipeline = inkmill.pipeline.load(folder, device="cpu")
    family = pipeline.model.family
    fields = {
        "qwen-image-edit": {"images": [Image.new("RGB", (64, 64))]},
        "qwen3-tts": {"max_new_tokens": 4},
    }
    (output,) = pipeline.generate("a red kite", **fields.get(family, {}))
    print(family, output[:4].decode() if isinstance(output, bytes) else output.format)
"""


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=clean_environment())
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, less what git ignores, as a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", folder=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for words in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run("git", *author, *words, folder=folder)
    return folder


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """One for each native family. Some have a tokenizer.json, and the others a vocabulary and merges."""
    folders = [
        small_checkpoint.make_checkpoint(tmp_path_factory.mktemp("one"), small_checkpoint.small_shape()),
        random_qwen_image.make_checkpoint(tmp_path_factory.mktemp("two")),
        random_qwen_image.make_checkpoint(tmp_path_factory.mktemp("edit"), edits=True),
        speech_checkpoint.make_checkpoint(tmp_path_factory.mktemp("speech"), "custom_voice"),
    ]
    assert [any(folder.rglob("tokenizer.json")) for folder in folders] == [True, False, True, False]
    return folders


def share_torch(venv):
    """Link torch and its CUDA libraries into an environment, where pip then finds them installed."""
    [packages] = venv.glob("lib/*/site-packages")
    for found in distributions():
        if found.name == "torchvision" or not found.name.replace("_", "-").startswith(SHARED):
            continue
        for name in {file.parts[0] for file in found.files} - {".."}:
            if not (packages / name).exists():
                (packages / name).symlink_to(found.locate_file(name))


@pytest.fixture(scope="module", params=["wheel", "git", pytest.param("lowest", marks=pytest.mark.lowest)])
def venv(request, repository, tmp_path_factory):
    """An environment that was empty, and now holds inkmill."""
    folder = tmp_path_factory.mktemp(request.param)
    venv = folder / "venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv, folder=folder)
    if request.param == "lowest":
        uv = (sys.executable, "-m", "uv", "pip", "install", "--python", python)
        run(*uv, "--resolution=lowest-direct", "--requirements=pyproject.toml", ".", folder=repository)
        return venv
    requirement = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, folder=repository)
        [requirement] = folder.glob("*.whl")
    share_torch(venv)
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, folder=folder
    )
    return venv


def test_an_installed_copy_runs_every_native_family(venv, checkpoints, tmp_path):
    made = run(venv / "bin/python", "-c", RUN_EACH_FAMILY, *checkpoints, folder=tmp_path)
    expected = ["qwen-image-2.1 PNG", "qwen-image PNG", "qwen-image-edit PNG", "qwen3-tts RIFF"]
    assert made.splitlines() == expected


def test_an_installed_copy_serves_a_job_and_a_batch_and_says_its_version(venv, tmp_path):
    where = "import inkmill.api as package; print(package.__file__)"
    assert Path(run(venv / "bin/python", "-c", where, folder=tmp_path)).is_relative_to(venv)
    assert run(venv / "bin/inkmill", "--version", folder=tmp_path) == f"inkmill {VERSION}\n"
    (tmp_path / "sheet.csv").write_text("prompt,filename,size,steps\na red circle,circle.webp,64x64,2\n")

    port = free_port()
    command = [venv / "bin/inkmill", "up", "--device=cpu", f"--port={port}", f"--data={tmp_path / 'data'}"]
    with running(command, clean_environment(), tmp_path / "up.log") as up:
        http = connect(port, up)
        assert draw(http).startswith(b"\x89PNG")
        url = f"--url=http://127.0.0.1:{port}"
        run(venv / "bin/inkmill", "batch", "sheet.csv", "-o", "results", url, folder=tmp_path)
        assert (tmp_path / "results/circle.webp").read_bytes()[8:12] == b"WEBP"
        [worker] = http.get("/v1/fleet").json()["workers"]
        made_by = [job["run"] for job in http.get("/v1/jobs").json()["data"]]
        assert [(each["version"], each["worker"]) for each in made_by] == [(VERSION, worker["id"])] * 2
        assert f'inkmill_build_info{{version="{VERSION}"}} 1.0' in http.get("/metrics").text
        assert VERSION in (tmp_path / "up.log").read_text().splitlines()[0]
        assert "text/html" in http.get("/").headers["content-type"]
        family = psutil.Process(up.pid).children(recursive=True)
        assert up.stop(20) == 0
        assert not any(process.is_running() for process in family)


def test_the_client_installs_alone_and_calls_a_service(repository, tmp_path, service):
    run(
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "-o",
        tmp_path,
        "client",
        folder=repository,
    )
    [wheel] = tmp_path.glob(f"inkmill_client-{VERSION}-*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-compile", "--target", "alone", wheel, folder=tmp_path)
    assert [path.name for path in (tmp_path / "alone/inkmill").iterdir()] == ["client"]
    assert sum(path.stat().st_size for path in (tmp_path / "alone").rglob("*")) < 20_000_000
    program = f"""
import sys; sys.path.insert(0, "alone")
import standardwebhooks
from inkmill.client import Client
client = Client({service.url!r}, {service.key!r})
client.save(client.generate({QUICK!r}), "a.png")
"""
    # These flags hide this environment's packages.
    run(sys.executable, "-I", "-S", "-c", program, folder=tmp_path)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
