"""Real `inkmill` processes, forked from a server that has torch imported already."""

import json
import multiprocessing
import os
import signal
import sys

from harness.release import released_code
from inkmill.cli.up.processes import Tether

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["harness.preload"])


def _run(words, environment, log_path, release):
    from harness import saboteur
    from inkmill.cli.main import main

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    if release:
        command = [sys.executable, "-P", "-m", "inkmill.cli", *words]
        os.execve(sys.executable, command, environment | {"PYTHONPATH": str(released_code(release))})
    saboteur.install()
    sys.exit(main(words))


class Fork:
    """One running `inkmill` command, with its log.

    With `release`, it runs that commit's code, in a fresh interpreter and with no saboteur.
    """

    def __init__(self, words, environment, log_path, release=None):
        self.log_path = log_path
        log_path.touch()
        self._process = _context.Process(target=_run, args=(words, environment, log_path, release))
        self._process.start()
        self.pid = self._process.pid
        self._tether = Tether(self.pid)

    @property
    def exit_code(self):
        if (code := self._process.exitcode) is not None:
            self._tether.cut()
        return code

    @property
    def log(self):
        return self.log_path.read_text()

    def events(self, message):
        """The lines of its log that have this message."""
        lines = [json.loads(line) for line in self.log.splitlines() if line[:1] + line[-1:] == "{}"]
        return [line for line in lines if line["message"] == message]

    def wait(self, seconds=30):
        self._process.join(seconds)
        assert self.exit_code is not None, f"It did not exit:\n{self.log}"
        return self.exit_code

    def signal(self, number):
        if self.exit_code is None:
            os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def terminate(self):
        self.signal(signal.SIGTERM)

    def pause(self):
        self.signal(signal.SIGSTOP)

    def resume(self):
        self.signal(signal.SIGCONT)
