"""Installs the project outside the checkout. Its dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from harness.cluster import QUICK, clean_environment
from harness.commands import ROOT, connect, draw, running
from harness.ports import free_port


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_a_job(repository, tmp_path, source):
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, folder=repository)
        [requirement] = tmp_path.glob("*.whl")
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, folder=tmp_path)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not read
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(venv / "bin/python", "-m", "pip", "install", *offline, requirement, folder=tmp_path)
    where = "import inkmill.api as package; print(package.__file__)"
    assert Path(run(venv / "bin/python", "-c", where, folder=tmp_path)).is_relative_to(venv)

    port = free_port()
    command = [venv / "bin/inkmill", "up", "--device=cpu", f"--port={port}", f"--data={tmp_path / 'data'}"]
    with running(command, clean_environment(), tmp_path / "up.log") as up:
        http = connect(port, up)
        assert draw(http).startswith(b"\x89PNG")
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
    [wheel] = tmp_path.glob("inkmill_client-*.whl")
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
