"""Notes whose job a file belongs to, so that erasing a key finds it whatever Redis has forgotten."""

from inkmill.infra.queue.quota import OPERATOR
from inkmill.infra.store import Store, layout


def note_owner(store: Store, owner: str, job_id: str) -> None:
    """Call it before a job's first file is written. It blocks."""
    if owner != OPERATOR:  # That is no key, so it cannot be erased.
        store.put(layout.owner_note_key(owner, job_id), b"", "application/octet-stream")
