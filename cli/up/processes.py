"""Child processes that do not outlive their parent, even when it is killed."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO


class Tether:
    """Kills a process when this one ends, by means of a shell that waits for our end of a pipe to close."""

    def __init__(self, pid: int) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _; kill -KILL "$0"', str(pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def cut(self) -> None:
        """Call it once the process has ended, because its id may be reused."""
        if self._shell.returncode is None:
            self._shell.kill()
            self._shell.communicate()


class Child:
    """Runs in its own session, so that Ctrl-C reaches only the parent, which stops its children in order."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        environment: Mapping[str, str] | None = None,
        output: IO[bytes] | None = None,
        folder: Path | None = None,
    ) -> None:
        self._process = subprocess.Popen(
            command,
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._tether = Tether(self.pid)

    def exit_code(self) -> int | None:
        if (code := self._process.poll()) is not None:
            self._tether.cut()
        return code

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self, seconds: float) -> int:
        """Wait for it to end, and kill it after `seconds`."""
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._tether.cut()
        return self._process.wait()

    def stop(self, seconds: float) -> int:
        self.terminate()
        return self.wait(seconds)
