"""The group that a batch's jobs join. Its name is kept in the batch's folder, to resume or to cancel it."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from inkmill.cli.remote import Mistake, describe_group, say
from inkmill.client import APIError, Client, Group
from inkmill.client.files import write_whole

_FILE = ".inkmill-batch.group"


@dataclass(frozen=True)
class BatchGroup:
    """The group that this run's jobs join, and the one that the last run's joined."""

    name: str
    earlier_name: str | None


def open_group(client: Client, folder: Path, named: str | None) -> BatchGroup:
    """Choose the group that the user named, or the last run's if it is still open, or a new one."""
    earlier = _recorded(folder)
    name = named or earlier or _new_name()
    try:
        if not named and client.group(name).closed:
            name = _new_name()
    except APIError as refusal:
        if refusal.code != "group_not_found":
            raise
    write_whole(folder / _FILE, name.encode())
    return BatchGroup(name, earlier)


def close_group(client: Client, name: str) -> Group | None:
    """Close the group and return it, or return None if no job has joined it."""
    try:
        return client.close_group(name)
    except APIError as refusal:
        if refusal.code != "group_not_found":
            raise
        return None


def cancel_batch(client: Client, folder: Path) -> None:
    """Cancel a batch's jobs. Its group is closed first, so that a run which is going on submits no more."""
    name = _recorded(folder)
    if name is None or close_group(client, name) is None:
        raise Mistake(f"No batch has jobs that were submitted for {folder}.")
    say(describe_group(client.cancel_group(name)))


def _recorded(folder: Path) -> str | None:
    path = folder / _FILE
    return path.read_text(encoding="utf-8") if path.is_file() else None


def _new_name() -> str:
    return f"batch-{uuid.uuid4().hex[:12]}"
