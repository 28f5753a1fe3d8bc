"""The name of everything in the store. Only a destination's name holds a user's words."""

import json
import re

from inkmill.infra.queue.job import ID_PATTERN

MARKER = "installation.json"
PROBES = "probes/"  # The files of write tests.
INPUTS = "inputs/"
OUTPUTS = "outputs/"
UPLOADS = "uploads/"
DESTINATIONS = "destinations/"
OWNERS = "owners/"

_OWNER = "(operator|[0-9a-f]{10})"
_OURS = re.compile(
    rf"({INPUTS}|{OUTPUTS}){ID_PATTERN.pattern}/"
    rf"|{PROBES}[0-9a-f]{{16}}\.json"
    rf"|{UPLOADS}{_OWNER}/file_[0-9a-f]{{28}}"
    rf"|{OWNERS}{_OWNER}/{ID_PATTERN.pattern}"
)


def input_key(job_id: str, nonce: str, index: int) -> str:
    """The nonce keeps apart two requests that race with one idempotency key."""
    return f"{INPUTS}{job_id}/{nonce}-{index}"


def output_key(job_id: str, token: str, index: int, extension: str) -> str:
    """The claim's token is in the name, so a worker that has lost its job overwrites nothing."""
    return f"{OUTPUTS}{job_id}/{token}-{index}.{extension}"


def upload_key(owner: str, upload_id: str) -> str:
    return f"{UPLOADS}{owner}/{upload_id}"


def destination_key(owner: str, destination: str, index: int) -> str:
    """Output 0 of `a/b.png` goes to `a/b.png`, and output 1 to `a/b-2.png`."""
    stem, _, extension = destination.rpartition(".")
    name = f"{stem}-{index + 1}.{extension}" if index else destination
    return f"{DESTINATIONS}{owner}/{name}"


def owner_note_key(owner: str, job_id: str) -> str:
    """An empty file that says whose outputs these were, once they have outlived the job's record."""
    return f"{OWNERS}{owner}/{job_id}"


def probe_key(nonce: str) -> str:
    return f"{PROBES}{nonce}.json"


def marker(installation_id: str) -> bytes:
    return json.dumps({"id": installation_id}).encode()


def id_in_marker(marker: bytes | None) -> str | None:
    """The installation's id. A marker that was cut short counts as missing."""
    try:
        return str(json.loads(marker or b"")["id"])
    except (ValueError, KeyError, TypeError):
        return None


def is_ours(key: str) -> bool:
    """The bucket or the folder may also hold someone else's files."""
    return _OURS.match(key) is not None


def job_of(key: str) -> str:
    return key.split("/")[1]
