"""Installs a pinned program from conda-forge into the user's cache, with no conda and no root."""

import asyncio
import subprocess
import sys
from pathlib import Path

import platformdirs
from filelock import FileLock

from inkmill.infra.errors import Misconfigured


def conda_program(package: str, version: str, program: str) -> Path:
    """The program's path, after installing its package if this is the first time."""
    cache = platformdirs.user_cache_path("inkmill", ensure_exists=True)
    prefix = cache / f"{package}-{version}"
    with FileLock(cache / f"{prefix.name}.lock"):
        if not (prefix / ".complete").exists():
            print(f"Installing {package} {version} from conda-forge into {prefix}, once.", file=sys.stderr)
            # In a process of its own, so that the installer's threads and memory go when it is done.
            command = [sys.executable, "-P", "-m", __name__, f"{package}=={version}", str(prefix)]
            installer = subprocess.run(command, capture_output=True, text=True)
            if not (prefix / ".complete").exists():
                reason = (installer.stderr.strip().splitlines() or ["It gave no reason."])[-1]
                raise Misconfigured(f"Could not install {package} from conda-forge. {reason}")
    return prefix / "bin" / program


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=prefix.parent / "packages", show_progress=False)
    (prefix / ".complete").touch()


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
