"""Node.js and the npm packages that tests try the service with, installed once into the user's cache."""

import hashlib
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock

from inkmill.cli.up.conda import conda_program

_PACKAGES = (
    "ai@7.1.5",
    "@ai-sdk/openai@4.0.133",
    "@ai-sdk/openai-compatible@3.0.103",
    "openai@7.79.0",
    "openapi-typescript@7.13.0",
    "replicate@1.4.0",
    "typescript@5.9.3",
)


@contextmanager
def node_project():
    """Yields an empty folder from which the packages import, and a function that runs a command in it."""
    programs = conda_program("nodejs", "26.10.0", "node").parent
    digest = hashlib.sha256(" ".join(_PACKAGES).encode()).hexdigest()[:8]
    home = platformdirs.user_cache_path("inkmill") / f"npm-{digest}"
    path = os.pathsep.join(map(str, (programs, home / "node_modules/.bin", os.environ["PATH"])))

    def run(*command):
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    home.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as folder:
        with FileLock(home / "install.lock"):
            if not (home / ".complete").exists():
                quiet = ("--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts")
                run("npm", "install", "--prefix", home, *quiet, *_PACKAGES)
                (home / ".complete").touch()
        yield Path(folder), run
