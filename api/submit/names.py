"""The names that callers choose themselves: a group's, a destination's and a key's label."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, Field, JsonValue

from inkmill.infra.errors import BadRequest
from inkmill.pipeline.validation import shown

_LONGEST_PART_BYTES = 200  # A file system allows 255, and the store adds to a name while it writes.
_LONGEST_DESTINATION_BYTES = 700  # S3 allows 1,024, with the prefix and the owner's folder.
_FORMATS = {
    ".png": "png",
    ".jpg": "jpeg",
    ".jpeg": "jpeg",
    ".webp": "webp",
    ".wav": "wav",
    ".flac": "flac",
    ".mp3": "mp3",
    ".opus": "opus",
    ".aac": "aac",
    ".pcm": "pcm",
}


def _printable(name: str) -> str:
    if not name.isprintable() or name != name.strip():
        raise ValueError("should be printable, with no space at either end")
    return name


def _path(name: str) -> str:
    if "\\" in name or any(part in ("", ".", "..") for part in name.split("/")):
        raise ValueError("should be names joined by /, such as products/A17, with no empty name, . or ..")
    return name


def _storable(name: str) -> str:
    if len(name.encode()) > _LONGEST_DESTINATION_BYTES:
        raise ValueError(f"should have at most {_LONGEST_DESTINATION_BYTES} bytes")
    if any(len(part.encode()) > _LONGEST_PART_BYTES for part in name.split("/")):
        raise ValueError(f"should have at most {_LONGEST_PART_BYTES} bytes between slashes")
    return name


_Path = Annotated[str, Field(min_length=1), AfterValidator(_printable), AfterValidator(_path)]
GroupName = Annotated[
    str, Field(min_length=1, max_length=200), AfterValidator(_printable), AfterValidator(_path)
]
Destination = Annotated[_Path, AfterValidator(_storable)]
Label = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_printable)]


def format_of(destination: str) -> str | None:
    return _FORMATS.get(PurePosixPath(destination).suffix.lower())


def with_format_of(destination: str, request: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """A request that names no `output_format` gets the one that its destination's extension stands for."""
    named = format_of(destination)
    if named and request.get("output_format") is None and request.get("output") != "text":
        return request | {"output_format": named}
    return request


def destination_for(destination: str, planned: Mapping[str, JsonValue]) -> str:
    """The destination with an extension that tells the truth, since files are served by their extension."""
    suffix = PurePosixPath(destination).suffix.lower()
    made = "txt" if planned.get("output") == "text" else planned.get("output_format")
    named = "txt" if suffix == ".txt" else _FORMATS.get(suffix)
    if named and made in (None, named):
        return destination
    if made and not suffix:
        return f"{destination}.{made}"
    message = f"destination is {shown(destination)}, but should end in .{made or 'png'}, as the outputs do."
    raise BadRequest(message, param="destination")
