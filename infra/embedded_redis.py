"""The Redis that `inkmill up` runs for itself: persistent, and on a socket that only this user can reach."""

import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from inkmill.infra.conda import conda_program
from inkmill.infra.database import OLDEST_REDIS
from inkmill.infra.errors import Misconfigured
from inkmill.infra.keyspace import FORMAT
from inkmill.infra.processes import Child

PINNED_VERSION = "8.8.0"
# With `everysec`, Redis holds back writes that it has acknowledged while a sync is under way.
DURABLE = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction", "--save", "")
_LONGEST_SOCKET_PATH = 100


def redis_program() -> Path:
    for name in ("redis-server", "valkey-server"):
        if path := shutil.which(name):
            banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if (version := re.search(r"v=(\d+)", banner)) and int(version[1]) >= OLDEST_REDIS:
                return Path(path)
    try:
        return conda_program("redis-server", PINNED_VERSION, "redis-server")
    except Misconfigured as error:
        advice = f"Install Redis {OLDEST_REDIS} or later on the PATH, or give --redis-url."
        raise Misconfigured(f"{error}\n{advice}") from None


class EmbeddedRedis:
    def __init__(self, data: Path) -> None:
        self._folder = data.resolve() / "redis"
        self._socket = self._folder / "redis.sock"
        if len(bytes(self._socket)) > _LONGEST_SOCKET_PATH:
            name = hashlib.sha256(bytes(self._folder)).hexdigest()[:16]
            self._socket = Path("/tmp", f"inkmill-{os.getuid()}", f"{name}.sock")
        self._lock = FileLock(self._folder / "server.lock")
        self.url = f"unix://{quote(str(self._socket))}"

    def running(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._socket)) == 0 and self._socket.stat().st_uid == os.getuid()

    def reserve(self) -> bool:
        """Become the one process that may start it, for as long as this object lives. False if one is."""
        try:
            self._prepare_folders()
            self._lock.acquire(timeout=0.5)
        except Timeout:
            return False
        except OSError as error:
            raise Misconfigured(f"Cannot use {self._folder.parent} as --data: {error.strerror}.") from None
        return True

    def start(self) -> Child:
        """Returns once it listens; it may still be loading its files. Raises Misconfigured."""
        log = self._folder / "redis.log"
        where = (
            "--dir",
            self._folder,
            "--port",
            "0",
            "--unixsocket",
            self._socket,
            "--unixsocketperm",
            "600",
        )
        with log.open("wb") as output:
            server = Child([redis_program(), *where, *DURABLE], output=output)
        while not self.running():
            if server.exit_code() is not None:
                last_words = "\n".join(log.read_text(errors="replace").splitlines()[-3:])
                raise Misconfigured(f"The embedded Redis did not start. {log} ends:\n{last_words}")
            time.sleep(0.02)
        return server

    def _prepare_folders(self) -> None:
        for folder in (self._folder, self._socket.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise Misconfigured(f"{folder} belongs to another user. Give another --data.")
        marker = self._folder.parent / "inkmill.json"
        if not marker.exists():
            marker.write_text(json.dumps({"format": FORMAT}))
        if (stored := json.loads(marker.read_text())["format"]) != FORMAT:
            raise Misconfigured(f"{marker.parent} holds format {stored}, but this release reads {FORMAT}.")
