"""The SHA-256 of the single files that replace parts of a checkpoint. No torch here."""

import hashlib
import re
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.weights.files import fingerprint, single_files

_SHA256 = re.compile(r"[0-9a-f]{64}")


class _Digests(Mapping[str, str]):
    """Looking one up waits until its file has been hashed. A part in two files has two, with a comma."""

    def __init__(self, pending: Mapping[str, list[Future[str]]]) -> None:
        self._pending = pending

    def __getitem__(self, part: str) -> str:
        return ",".join(digest.result() for digest in self._pending[part])

    def __iter__(self) -> Iterator[str]:
        return iter(self._pending)

    def __len__(self) -> int:
        return len(self._pending)

    def __deepcopy__(self, _memo: object) -> dict[str, str]:
        """This is how `dataclasses.asdict` copies a field."""
        return dict(self)


def file_digests(options: EngineOptions) -> Mapping[str, str]:
    """For `Provenance.files`. The files are hashed in the background, while the model loads."""
    pending = {
        part: [_start_hashing(path, fingerprint(path)) for path in paths]
        for part, paths in single_files(options).items()
    }
    return _Digests(pending)


@lru_cache
def _start_hashing(path: Path, version: str) -> Future[str]:
    digest: Future[str] = Future()

    def work() -> None:
        try:
            digest.set_result(_sha256(path, version))
        except OSError as error:
            digest.set_exception(error)

    # An executor's threads would keep a process that wants to exit waiting for the hash.
    threading.Thread(target=work, name="digest", daemon=True).start()
    return digest


def _sha256(path: Path, version: str) -> str:
    """A file is hashed once on a machine, and not at all if the hub's cache has named it by its hash."""
    blob = path.resolve()
    if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name):
        return blob.name
    note = user_cache_path("inkmill") / "digests" / hashlib.sha256(version.encode()).hexdigest()
    with suppress(OSError):
        if _SHA256.fullmatch(known := note.read_text()):
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):  # a read-only cache only costs time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
