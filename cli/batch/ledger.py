"""What a batch has submitted and saved, kept in its folder so that no row is paid for twice."""

import hashlib
import json
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import filelock

from inkmill.cli.batch.rows import Row
from inkmill.cli.remote import Mistake

_FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """How far one row has come."""

    status: str = "new"  # It becomes "submitted", and then the job's last status.
    attempt: int = 0
    job_id: str | None = None
    files: dict[str, str] = field(default_factory=dict)  # The SHA-256 of each saved file, by its name.
    seed: int | None = None
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    written: dict[str, str] = field(default_factory=dict)  # The job's `text` and `revised_prompt`.
    model: str | None = None  # The job's, which a row need not name.


class Ledger:
    """A log of JSON lines: a header, then entries, of which the last for each row counts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / ".inkmill-batch.jsonl"
        self._entries: dict[str, Entry] = {}
        self._batch_id = uuid.uuid4().hex
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._stack.enter_context(filelock.FileLock(self._path.with_suffix(".lock"), timeout=0))
        except filelock.Timeout:
            raise Mistake(f"Another batch is writing to {self._folder}.") from None
        with ExitStack() as unlock_on_failure:
            unlock_on_failure.push(self._stack)
            if not self._load():
                self._append({"format": _FORMAT, "batch": self._batch_id})
            unlock_on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def started(self) -> bool:
        return bool(self._entries)

    def entry(self, row: Row) -> Entry:
        return self._entries.get(row.key, Entry())

    def record(self, row: Row, entry: Entry) -> None:
        self._entries[row.key] = entry
        self._append({"row": row.key, **asdict(entry)})

    def idempotency_key(self, row: Row) -> str:
        """The key is known before the row is sent, so a job is found again even if its answer was lost."""
        return f"batch-{self._batch_id}-{row.key}-{self.entry(row).attempt}"

    def is_saved(self, row: Row) -> bool:
        entry = self.entry(row)
        files = ((self._folder / name, digest) for name, digest in entry.files.items())
        return entry.status == "succeeded" and all(
            path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == digest
            for path, digest in files
        )

    def unfinished_jobs(self) -> list[str]:
        """It takes no lock, so it can be asked while a batch runs. The last to be submitted comes first."""
        self._load()
        entries = reversed(self._entries.values())
        return [entry.job_id for entry in entries if entry.job_id and entry.status == "submitted"]

    def _load(self) -> bool:
        """Returns False if there is no log yet."""
        lines = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # A kill may have cut the last line short.
                lines.append(json.loads(line))
        if not lines:
            return False
        if lines[0].get("format") != _FORMAT:
            raise Mistake(f"{self._path} is damaged or from a newer inkmill. Choose another folder.")
        self._batch_id = lines[0]["batch"]
        for each in lines[1:]:
            key = each.pop("row")
            self._entries[key] = Entry(**each)
        return True

    def _append(self, value: dict[str, object]) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write(f"\n{json.dumps(value)}")
