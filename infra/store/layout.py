"""The name of everything in the store. Only a destination's name and an adapter's hold a user's words."""

import hashlib
import json
import re
import secrets

from inkmill.infra.queue.job import ID_PATTERN

MARKER = "installation.json"
ADOPTED = "adopted"  # Its presence says that --adopt-store has been used on this store.
ADOPT_AGAIN = "adopt"  # An operator makes this file, to use that flag once more.
PROBES = "probes/"  # The files of write tests.
INPUTS = "inputs/"
OUTPUTS = "outputs/"
UPLOADS = "uploads/"
VOICES = "voices/"
LORAS = "loras/"
DESTINATIONS = "destinations/"
OWNERS = "owners/"
HOLDERS = "holders/"
KEY_EVENTS = "journal/keys/"
ERASURES = "journal/jobs/"
DELETIONS = "journal/deleted/"

_OWNER = "(operator|[0-9a-f]{10})"
_LORA = re.compile(rf"{LORAS}{_OWNER}/[^/]+/(?P<version>[0-9]+)-[0-9a-f]{{32}}")
_OURS = re.compile(
    rf"({INPUTS}|{OUTPUTS}){ID_PATTERN.pattern}/"
    rf"|{PROBES}[0-9a-f]{{16}}\.json"
    rf"|{UPLOADS}{_OWNER}/file_[0-9a-f]{{28}}"
    rf"|{VOICES}{_OWNER}/voice_[0-9a-f]{{28}}"
    rf"|{_LORA.pattern}\.[0-9a-f]{{8}}\.partial"
    rf"|{OWNERS}{_OWNER}/{ID_PATTERN.pattern}"
    rf"|{ERASURES}[0-9]+-[0-9a-f]{{16}}"
    rf"|{DELETIONS}{_OWNER}/[0-9a-f]{{32}}"
)


def new_input_key(job_id: str) -> str:
    """Nobody can guess it, and it keeps apart two requests that race with one idempotency key."""
    return f"{INPUTS}{job_id}/{secrets.token_hex(16)}"


def output_key(job_id: str, token: str, index: int, extension: str) -> str:
    """The claim's token is in the name, so a worker that has lost its job overwrites nothing."""
    return f"{OUTPUTS}{job_id}/{token}-{index}.{extension}"


def new_upload_key(owner: str, upload_id: str) -> str:
    """Both ids are shown to others, so they must not be enough to find the file."""
    return f"{UPLOADS}{owner}/{upload_id}-{secrets.token_hex(16)}"


def new_voice_key(owner: str, voice_id: str) -> str:
    return f"{VOICES}{owner}/{voice_id}-{secrets.token_hex(16)}"


def lora_folder(owner: str, name: str | None = None) -> str:
    return f"{LORAS}{owner}/" if name is None else f"{LORAS}{owner}/{name}/"


def new_lora_key(owner: str, name: str, version: int) -> str:
    return f"{lora_folder(owner, name)}{version}-{secrets.token_hex(16)}"


def lora_begun_before(key: str, moment: float) -> bool:
    """Whether this is the key of an adapter whose upload began before then."""
    found = _LORA.fullmatch(key)
    return found is not None and int(found["version"]) < moment * 1e6


def destination_key(owner: str, destination: str, index: int, taken: int = 0) -> str:
    """Output 0 of `b.png` goes to `b.png`, and output 1 to `b-2.png`, or if that is taken to `b-2_1.png`."""
    stem, _, extension = destination.rpartition(".")
    number = f"{index + 1}_{taken}" if taken else f"{index + 1}"
    name = f"{stem}-{number}.{extension}" if index else destination
    return f"{DESTINATIONS}{owner}/{name}"


def aside_key(key: str, taken: int) -> str:
    """Where the derived `b-2.png` goes when a job asks for that name: `b-2_1.png`, or the next."""
    stem, _, extension = key.rpartition(".")
    return f"{stem}_{taken}.{extension}"


def with_former_keys(key: str) -> list[str]:
    """A derived name, and each from which its file may have moved aside: `b-2_1.png` and `b-2.png`."""
    stem, _, extension = key.rpartition(".")
    former, _, taken = stem.rpartition("_")
    if not (former and taken.isdecimal()):
        return [key]
    return [key, *with_former_keys(f"{former}.{extension}")]


def owner_note_key(owner: str, job_id: str) -> str:
    """An empty file that says whose job's files these are, in case Redis no longer knows."""
    return f"{OWNERS}{owner}/{job_id}"


def destination_digest(destination: str) -> str:
    """What stands for a destination's key in other names, which must hold none of a user's words."""
    return hashlib.sha256(destination.encode()).hexdigest()[:32]


def holder_note_key(destination: str) -> str:
    """The file that says which output is in a destination, which is given by its key."""
    return f"{HOLDERS}{destination.split('/')[1]}/{destination_digest(destination)}"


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
    """Whether the sweep may judge a file. It may be someone else's, or a whole adapter, which stays."""
    return _OURS.match(key) is not None


def job_of(key: str) -> str:
    return key.split("/")[1]


def upload_of(key: str) -> tuple[str, str]:
    """The owner and the id of an upload or a voice."""
    owner, name = key.split("/")[1:3]
    return owner, name.partition("-")[0]
