"""The Redis that `inkmill up` runs for itself: persistent, and on a socket that only this user can reach."""

import errno
import hashlib
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from inkmill.cli.up.conda import conda_program
from inkmill.cli.up.processes import Child
from inkmill.infra.errors import Misconfigured
from inkmill.infra.redis.checks import OLDEST_REDIS
from inkmill.infra.redis.keyspace import FORMAT
from inkmill.infra.settings import Settings

log = logging.getLogger(__name__)

PINNED_VERSION = "8.8.0"
# With `everysec`, Redis holds back writes that it has acknowledged while a sync is under way.
DURABLE = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction", "--save", "")
_LONGEST_SOCKET_PATH = 100
_LEAST_FREE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 20


def redis_program() -> Path:
    for name in ("redis-server", "valkey-server"):
        if path := shutil.which(name):
            banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if (version := re.search(r"v=(\d+)", banner)) and int(version[1]) >= OLDEST_REDIS:
                return Path(path)
    try:
        return conda_program("redis-server", PINNED_VERSION, "redis-server")
    except Misconfigured as error:
        hint = f"Install Redis {OLDEST_REDIS} or later on the PATH, or give --redis-url."
        raise Misconfigured(f"{error}\n{hint}") from None


@contextmanager
def redis_url(settings: Settings) -> Iterator[str]:
    """The Redis that was given, or else the embedded one. If `up` is not running that, this does."""
    if settings.redis_url:
        yield settings.redis_url.get_secret_value()
        return
    embedded = EmbeddedRedis(settings.data)
    server = embedded.start() if embedded.reserve() else None
    try:
        yield embedded.url
    finally:
        if server:
            server.stop(10)


class EmbeddedRedis:
    """The Redis whose files are in one data folder."""

    def __init__(self, data: Path) -> None:
        self._folder = data.resolve() / "redis"
        self._socket = self._folder / "redis.sock"
        if len(bytes(self._socket)) > _LONGEST_SOCKET_PATH:
            name = hashlib.sha256(bytes(self._folder)).hexdigest()[:16]
            self._socket = Path("/tmp", f"inkmill-{os.getuid()}", f"{name}.sock")
        self._marker = self._folder.parent / "inkmill.json"
        self._log = self._folder / "redis.log"
        self._lock = FileLock(self._folder / "server.lock")
        self.url = f"unix://{quote(str(self._socket))}"

    def running(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            return connection.connect_ex(str(self._socket)) == 0 and self._socket.stat().st_uid == os.getuid()

    def reserve(self) -> bool:
        """Lock the data folder for as long as this object lives. False if another process has it."""
        try:
            self._prepare_folders()
            self._lock.acquire(timeout=0.5)
        except Timeout:
            return False
        except OSError as error:
            raise self._unusable(error) from None
        return True

    def start(self) -> Child:
        """Returns once it has loaded its files. Raises Misconfigured."""
        program = redis_program()
        place = (
            "--dir",
            self._folder,
            "--port",
            "0",
            "--unixsocket",
            self._socket,
            "--unixsocketperm",
            "600",
        )
        try:
            self._check_space()
            self._drop_unwritten_tail()
            with self._log.open("wb") as output:
                server = Child([program, *place, *DURABLE], output=output)
        except OSError as error:
            raise self._unusable(error) from None
        while not self._has_loaded():
            if server.exit_code() is not None:
                raise Misconfigured(self._why_it_ended(program))
            time.sleep(0.02)
        return server

    def note_format(self) -> None:
        """Record that the folder has the present format, so that an earlier release leaves it alone."""
        self._marker.write_text(json.dumps({"format": FORMAT}))

    def _has_loaded(self) -> bool:
        with suppress(RedisError), Redis.from_url(self.url, retry=Retry(NoBackoff(), 0)) as client:
            return self.running() and bool(client.ping())
        return False

    def _check_space(self) -> None:
        """Raise OSError on a full disk, where Redis could not even log why it stops."""
        with tempfile.TemporaryFile(dir=self._folder, buffering=0) as file:
            for _ in range(_LEAST_FREE_BYTES // 4096):
                file.write(bytes(4096))
            os.fsync(file.fileno())

    def _drop_unwritten_tail(self) -> None:
        """A power cut can leave zeros where a write had been given room but had not reached the disk.

        Redis acknowledges only what is on the disk, and each write ends in a newline, so nothing is lost.
        """
        for path in self._folder.glob("appendonlydir/*.incr.aof"):
            with path.open("r+b") as file:
                size = file.seek(0, os.SEEK_END)
                end = size
                while end:
                    start = file.seek(max(0, end - _BLOCK_BYTES))
                    end = start + len(file.read(end - start).rstrip(b"\0"))
                    if end > start:
                        break
                if end < size:
                    file.truncate(end)
                    log.warning(
                        "Dropped the zeros that a power cut left in Redis's log", extra={"bytes": size - end}
                    )

    def _why_it_ended(self, program: Path) -> str:
        said = self._log.read_text(errors="replace")
        last_words = "\n".join(said.splitlines()[-3:])
        message = f"The embedded Redis did not start. {self._log} ends:\n{last_words}"
        files = self._folder / "appendonlydir"
        if self._is_anothers(files, said):
            message += (
                f"\nIts files were written by another server than {program}, or by a later version, and need "
                "no repair. Make that server the only redis-server or valkey-server on the PATH. If inkmill "
                "had installed it, leave none there."
            )
        elif re.search("append only file|AOF|RDB", last_words):
            message += (
                f"\nIts files are damaged. Restore {files} from a backup. Or copy that folder, and run "
                f"`{program.with_name(program.name.replace('server', 'check-aof'))} --fix "
                f"{files / 'appendonly.aof.manifest'}`, which drops every change from the damage on."
            )
        return message

    def _is_anothers(self, files: Path, said: str) -> bool:
        """Redis and Valkey cannot read each other's newer files, and Redis takes Valkey's for damaged."""
        if "Can't handle RDB format version" in said:
            return True
        for path in files.glob("*.base.rdb"):
            with path.open("rb") as file:
                if file.read(6) == b"VALKEY" and "Reading RDB base file" not in said:
                    return True
        return False

    def _unusable(self, error: OSError) -> Misconfigured:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " Free some space on that disk, and start again." if is_full else ""
        return Misconfigured(f"Cannot use {self._folder.parent} as --data: {error.strerror}.{remedy}")

    def _prepare_folders(self) -> None:
        for folder in (self._folder, self._socket.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise Misconfigured(f"{folder} belongs to another user. Give another --data.")
        marker = self._marker
        # A power cut can leave it empty or full of zeros. Redis holds the format too, so nothing is guessed.
        if not marker.exists() or not marker.read_bytes().strip(b"\0"):
            self.note_format()
        try:
            stored = json.loads(marker.read_bytes())["format"]
        except (ValueError, KeyError, TypeError):
            raise Misconfigured(f"{marker} is damaged. Delete it, and it will be written again.") from None
        if stored not in range(1, FORMAT + 1):
            raise Misconfigured(f"{marker.parent} holds format {stored}, but this release reads {FORMAT}.")
