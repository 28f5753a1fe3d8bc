"""The group that a batch's jobs join. Its name is kept in the batch's folder, to resume or to cancel it."""

import re
import uuid
from dataclasses import dataclass
from pathlib import Path

from inkmill.cli.batch.ledger import Ledger
from inkmill.cli.remote import Mistake, describe_group, say
from inkmill.client import APIError, Client, Group
from inkmill.client.files import write_whole

_FILE = ".inkmill-batch.group"
_CANCELED = ".inkmill-batch.canceled"  # It tells a run that is going on to submit no more.
_OWN_NAME = re.compile(r"batch-[0-9a-f]{12}")


class BatchCanceled(Exception):
    """`--cancel` was given for a batch while it ran."""


@dataclass(frozen=True)
class BatchGroup:
    """The group that this run's jobs join, and the one that the last run's joined."""

    name: str
    earlier_name: str | None


def open_group(client: Client, folder: Path, named: str | None) -> BatchGroup:
    """Choose the group that the user named, or the batch's own if it is still open, or a new one."""
    earlier = _recorded(folder)
    name = named or _own(earlier) or _new_name()
    try:
        if not named and client.group(name).closed:
            name = _new_name()
    except APIError as refusal:
        if refusal.code != "group_not_found":
            raise
    write_whole(folder / _FILE, name.encode())
    (folder / _CANCELED).unlink(missing_ok=True)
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
    """Cancel a batch's jobs. A group that the user named may hold other work, so it is left as it is."""
    name = _recorded(folder)
    if name is None:
        raise Mistake(f"No batch has jobs that were submitted for {folder}.")
    (folder / _CANCELED).touch()
    group = _own(name) and close_group(client, name)
    if group:
        say(describe_group(client.cancel_group(name)))
    # An earlier run may have put its jobs in another group.
    canceled = sum(_cancel(client, job_id) for job_id in Ledger(folder).unfinished_jobs())
    if not _own(name):
        say(f"{canceled:,} canceled. The group {name} stays as it was for its other jobs.")
    elif not group:
        say(f"{canceled:,} canceled.")


def is_canceled(folder: Path) -> bool:
    return (folder / _CANCELED).exists()


def _cancel(client: Client, job_id: str) -> bool:
    try:
        return client.cancel(job_id).status == "canceled"
    except APIError as refusal:
        if refusal.status != 404:
            raise
        return False


def _recorded(folder: Path) -> str | None:
    path = folder / _FILE
    return path.read_text(encoding="utf-8") if path.is_file() else None


def _own(name: str | None) -> str | None:
    """The name, unless the user chose it."""
    return name if name and _OWN_NAME.fullmatch(name) else None


def _new_name() -> str:
    return f"batch-{uuid.uuid4().hex[:12]}"
