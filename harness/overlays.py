"""Other people's packages that tests compare with, each installed once into a folder of its own.

Put first on the path, such a folder overlays our environment, and so it needs no second copy of torch.
"""

import hashlib
import subprocess
import sys

import platformdirs
from filelock import FileLock


def overlay(name, *pip_arguments):
    """The folder that holds exactly these packages, without their dependencies."""
    cache = platformdirs.user_cache_path("inkmill", ensure_exists=True)
    version = hashlib.sha256(repr((sys.version_info[:2], pip_arguments)).encode()).hexdigest()[:8]
    folder = cache / f"{name}-{version}"
    with FileLock(cache / f"{folder.name}.lock"):
        if not (folder / ".complete").exists():
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
            subprocess.run([*command, "--target", folder, *pip_arguments], check=True)
            (folder / ".complete").touch()
    return folder
