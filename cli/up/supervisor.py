"""Runs the processes of `inkmill up`: restarts those that die, and stops them in order."""

import json
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from inkmill.cli.main import MISCONFIGURED
from inkmill.cli.up.embedded_redis import EmbeddedRedis
from inkmill.cli.up.processes import Child
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import ENV_PREFIX

log = logging.getLogger(__name__)

SAMPLE_INPUT = {"prompt": "a red circle on a white background"}

_STEADY_SECONDS = 60  # A process that lasted this long starts its backoff afresh.
_LONGEST_BACKOFF_SECONDS = 30
_STOP_SECONDS = 8
_MOST_FAILED_STARTS = 3


@dataclass
class _Process:
    """A process that should be running."""

    name: str
    start: Callable[[], Child]
    child: Child | None = None
    start_at: float = 0
    failures: int = 0
    ready_file: Path | None = None  # A worker makes this file once it takes jobs.
    failed_starts: int = 0  # how many times in a row a signal killed it before it was ready

    def tend(self) -> int | None:
        """Start it if that is due. Returns its exit code if it has just ended."""
        now = time.monotonic()
        if self.child is None and now >= self.start_at:
            self.child = self.start()
            self.start_at = now
        if self.child is None or (code := self.child.exit_code()) is None:
            return None
        self.failures = 0 if now - self.start_at > _STEADY_SECONDS else self.failures + 1
        self.child = None
        self.start_at = now + min(0.25 * 2**self.failures, _LONGEST_BACKOFF_SECONDS)
        if self.ready_file and self.ready_file.exists():
            self.ready_file.unlink()
            self.failed_starts = 0
        elif self.ready_file and code < 0:
            self.failed_starts += 1
        return code


@dataclass(frozen=True)
class Announcement:
    """What the banner says about the model."""

    model_name: str | None  # One that can run the sample, if any needs no more than a prompt.
    notes: Sequence[str]


class Supervisor:
    """Keeps Redis, the API and the workers running. It gives up on a fault that a restart would repeat."""

    def __init__(self, settings: Settings, devices: Sequence[str | None]) -> None:
        """There is one worker for each of `devices`."""
        self._settings = settings
        self._stopping = False
        self._announced = False
        self._api_may_have_used_data = False
        self._makes_data_folder = settings.redis_url is None and not os.path.lexists(settings.data)
        self._environment = os.environ | settings.as_environment()
        self._redis: list[_Process] = []
        if settings.redis_url is None:
            embedded = EmbeddedRedis(settings.data)
            if not embedded.reserve():
                raise Misconfigured(f"Another `inkmill up` is using {settings.data}. Give another --data.")
            self._redis.append(_Process("redis", embedded.start))
            self._environment[f"{ENV_PREFIX}REDIS_URL"] = embedded.url
        self._api = _Process("api", partial(self._spawn, "api"))
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="inkmill-up-")
        except OSError as error:
            raise Misconfigured(f"{error.strerror}. Free some space there, or set TMPDIR.") from None
        self._workers = [self._worker(index, device) for index, device in enumerate(devices)]

    def run(self, migrate: Callable[[str], object], check: Callable[[], Announcement]) -> int:
        """Run until a signal comes. The workers start up during `check`, which may refuse the start.

        `migrate` is given Redis's URL, before any process uses it.
        """
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                signal.signal(number, self._on_signal)
        try:
            if self._listening():
                raise Misconfigured(f"Port {self._settings.port} is in use. Give another with --port.")
            for process in self._redis:
                process.tend()
            given = self._settings.redis_url
            migrate(given.get_secret_value() if given else EmbeddedRedis(self._settings.data).url)
            for process in self._workers_that_may_start:
                process.tend()
            return self._supervise(check())
        finally:
            # The API outlasts the workers, so that it answers for the jobs that they finish while draining.
            self._stop(self._workers, self._settings.grace_seconds + 2)
            self._stop([self._api], _STOP_SECONDS)
            self._stop(self._redis, _STOP_SECONDS)
            if self._makes_data_folder and not self._api_may_have_used_data:
                _remove_data_folder(self._settings.data)

    @property
    def _workers_that_may_start(self) -> list[_Process]:
        """A worker would refuse a store that the API has yet to adopt."""
        return [] if self._settings.adopt_store and not self._announced else self._workers

    def _supervise(self, announcement: Announcement) -> int:
        self._api_may_have_used_data = True
        while not self._stopping:
            if not self._announced and self._api.child and self._listening():
                print(self._banner(announcement), flush=True)
                self._announced = True
            for process in (*self._redis, self._api, *self._workers_that_may_start):
                if (code := process.tend()) is not None:
                    if code == MISCONFIGURED:
                        if process is self._api and not self._announced:
                            # It took no job, but it may have paired this Redis with a store elsewhere.
                            self._api_may_have_used_data = self._settings.store is not None
                        return code  # The process has logged the reason.
                    if not (self._announced or process in self._workers):
                        log.error(f"The {process.name} ended as it was starting", extra={"exit_code": code})
                        return max(code, 1)
                    if process.failed_starts == _MOST_FAILED_STARTS:
                        raise Misconfigured(_died_while_loading(signal.Signals(-code)))
                    log.warning(f"The {process.name} ended, and will be restarted", extra={"exit_code": code})
            time.sleep(0.05)
        log.info("Stopping")
        return 0

    def _on_signal(self, number: int, _: object) -> None:
        if self._stopping and number == signal.SIGINT:
            os._exit(130)  # This is a second Ctrl-C. The children's tethers end them.
        self._stopping = True

    def _stop(self, processes: Sequence[_Process], seconds: float) -> None:
        children = [process.child for process in processes if process.child]
        end = time.monotonic() + seconds
        for child in children:
            child.terminate()
        for child in children:
            child.wait(max(0, end - time.monotonic()))

    def _worker(self, index: int, device: str | None) -> _Process:
        ready_file = Path(self._scratch.name, f"worker-{index}")
        flags = [*self._worker_flags(index, device), f"--ready-file={ready_file}"]
        return _Process("worker", partial(self._spawn, "worker", *flags), ready_file=ready_file)

    def _spawn(self, *words: str) -> Child:
        # -P: a folder named `inkmill` in the working directory must not stand in for the package.
        return Child([sys.executable, "-P", "-m", "inkmill.cli", *words], environment=self._environment)

    def _worker_flags(self, index: int, device: str | None) -> list[str]:
        port = self._settings.health_port
        return [
            *([f"--device={device}"] if device else []),
            *([f"--health-port={port + index}"] if port else []),
        ]

    @property
    def _address(self) -> tuple[str, int]:
        host = self._settings.host.strip("[]")
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), self._settings.port

    def _listening(self) -> bool:
        try:
            socket.create_connection(self._address, timeout=1).close()
        except OSError:
            return False
        return True

    def _banner(self, announcement: Announcement) -> str:
        host, port = self._address
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        key = ' -H "Authorization: Bearer $INKMILL_API_KEY"' if self._settings.api_key else ""
        has_several = self._settings.models or self._settings.more_models
        named = {"model": announcement.model_name} if has_several else {}
        body = json.dumps({**named, "input": SAMPLE_INPUT})
        sample = f"curl {url}/v1/jobs{key} -H 'Prefer: wait=60' -d '{body}'"
        if announcement.model_name is None:
            sample = f"curl {url}/v1/models{key}"
        lines = [
            f"inkmill is up at {url}",
            *announcement.notes,
            f"Its data is in {self._settings.data}." if self._redis else "",
            "Jobs are taken now, and run once a worker has loaded. Open that address in a browser, or try:",
            f"  {sample}",
        ]
        return "\n" + "\n".join(filter(None, lines)) + "\n"


def _remove_data_folder(data: Path) -> None:
    """Remove what a refused start wrote. Anyone else's files stay, and the folder with them."""
    for name in ("redis", "store"):
        shutil.rmtree(data / name, ignore_errors=True)
    with suppress(OSError):
        (data / "inkmill.json").unlink()
        data.rmdir()


def _died_while_loading(cause: signal.Signals) -> str:
    hint = "`inkmill doctor` checks the driver and the libraries."
    if cause is signal.SIGKILL:
        hint = "That is usually the system, when it runs out of memory."
    return f"A worker died {_MOST_FAILED_STARTS} times before it was ready, last by {cause.name}. {hint}"
