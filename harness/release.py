"""A release's code, from the repository's history, so that it can make data for today's to open."""

import io
import subprocess
import tarfile
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

RELEASES = ("795f4e7", "41d3c19")
_PACKAGES = ("api", "cli", "client", "infra", "pipeline", "worker")


@cache
def released_code(commit):
    """A folder for PYTHONPATH, whose `inkmill` hides the installed one."""
    cache_folder = platformdirs.user_cache_path("inkmill", ensure_exists=True)
    folder = cache_folder / f"release-{commit}"
    with FileLock(cache_folder / f"{folder.name}.lock"):
        if not (folder / "inkmill/__init__.py").exists():
            archive = subprocess.check_output(
                ["git", "archive", commit, *_PACKAGES], cwd=Path(__file__).parents[1]
            )
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder / "inkmill")
            (folder / "inkmill/__init__.py").touch()
    return folder
