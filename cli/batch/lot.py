"""The group that a batch's jobs join. Its name is kept in the batch's folder, to resume or to cancel it."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from inkmill.cli.groups import describe
from inkmill.cli.remote import Mistake, say
from inkmill.client import APIError, Client, Group
from inkmill.client.files import write_whole

_FILE = ".inkmill-batch.group"


@dataclass(frozen=True)
class Lot:
    group: str | None  # None if the service has no groups
    earlier_group: str | None  # the last run's


def open_lot(client: Client, folder: Path, named: str | None) -> Lot:
    """Its group is the one that was named, or the last run's while it is open, or a new one."""
    earlier = _recorded(folder)
    name = named or earlier or _new_name()
    try:
        if not named and client.group(name).closed:
            name = _new_name()
    except APIError as refusal:
        if refusal.status != 404:
            raise
        if refusal.code != "group_not_found":  # The service is of a release that has no groups.
            return Lot(None, earlier)
    write_whole(folder / _FILE, name.encode())
    return Lot(name, earlier)


def close_group(client: Client, name: str) -> Group | None:
    """None if no job has joined it."""
    try:
        return client.close_group(name)
    except APIError as refusal:
        if refusal.code != "group_not_found":
            raise
        return None


def cancel_lot(client: Client, folder: Path) -> None:
    """The group is closed first, so that a batch which is still running submits no more."""
    name = _recorded(folder)
    if name is None or close_group(client, name) is None:
        raise Mistake(f"No batch has jobs that were submitted for {folder}.")
    say(describe(client.cancel_group(name)))


def _recorded(folder: Path) -> str | None:
    path = folder / _FILE
    return path.read_text(encoding="utf-8") if path.is_file() else None


def _new_name() -> str:
    return f"batch-{uuid.uuid4().hex[:12]}"
