"""Reads local files for a request, and writes results to the disk."""

import base64
import io
import mimetypes
import numbers
import os
import re
import sys
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx

from inkmill.client.errors import InkmillError
from inkmill.client.records import File, Job, Output, Voice

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_FORMATS = {".png", ".jpeg", ".webp", ".gif", ".bmp", ".tiff", ".avif", ".heic", ".pdf", ".txt"}
_FORMATS |= {".wav", ".flac", ".mp3", ".opus", ".aac", ".pcm", ".m4a"}
_SPELLINGS = {".jpg": ".jpeg", ".tif": ".tiff", ".ogg": ".opus"}


def to_json(value: object) -> object:
    """Return `value` with each path, bytes, open file, PIL image and earlier output replaced by a link."""
    if isinstance(value, Mapping):
        return {name: to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, Job):
        return f"job:{value.id}"
    if isinstance(value, File):
        return value.link
    if isinstance(value, Voice):
        return value.id
    if isinstance(value, Output):
        return f"job:{value.job_id}/{value.index}"
    if isinstance(value, numbers.Real) and not isinstance(value, int | float):  # numpy's, from a data frame
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    data = content(value)
    # The service goes by the bytes, so there is no need to guess a type here.
    return (
        value if data is None else f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    )


def is_file(value: object) -> bool:
    """Whether `value` could stand for a file: it is no JSON value, or is a string that names one here."""
    if isinstance(value, str):
        return len(value) < 4096 and os.path.isfile(value)  # noqa: PTH113 (Path's raises on long names)
    return not isinstance(value, numbers.Real | Mapping | None)


def is_url(target: str | os.PathLike[str]) -> bool:
    """Whether the target is like `s3://bucket/x`. A Path keeps only one slash, and `C:/x` is a drive."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(target)))


def extension(output: Output) -> str:
    return Path(output.key or "").suffix or mimetypes.guess_extension(output.content_type) or ".bin"


def destinations(job: Job, target: str | os.PathLike[str]) -> list[Path]:
    """Name a file for each output: kite.png, kite-2.png and so on, or after the job in a folder."""
    path = Path(target)
    if path.is_dir() or os.fspath(target).endswith(("/", os.sep)):
        path /= job.id
    paths = []
    for output in job.output:
        _check_extension(path, output)
        stem = path.stem if output.index == 0 else f"{path.stem}-{output.index + 1}"
        named = path.with_name(stem + (path.suffix or extension(output)))
        paths.append(path if _is_stream(path) else named)
    return paths


def _check_extension(path: Path, output: Output) -> None:
    """Programs go by a file's extension, so it must not stand for another format than the bytes have."""
    named, made = (_SPELLINGS.get(each.lower(), each.lower()) for each in (path.suffix, extension(output)))
    if named in _FORMATS and named != made:
        raise InkmillError(
            f"{path.name} ends in {path.suffix}, but job {output.job_id} made {output.content_type}. "
            f"Save it as {path.with_suffix(extension(output)).name}, or submit with another output_format."
        )


def write_whole(path: Path, data: bytes) -> None:
    """Write atomically, so that an interruption leaves either the old file or the new one."""
    if _is_stream(path):
        path.write_bytes(data)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null, which must be neither replaced nor given an extension."""
    return path.exists() and not path.is_file()


class FileStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A large file as a request's body. Each try reads it anew, a piece at a time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self.size = self._path.stat().st_size

    def __iter__(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            while piece := file.read(1 << 20):
                yield piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


def named_content(file: object) -> tuple[str, bytes]:
    """The name and the bytes of a file to upload."""
    file = Path(file) if isinstance(file, str) else file
    data = content(file)
    if data is None:
        raise TypeError(f"A file is a path, bytes, an open file or a PIL image, but this is {type(file)}.")
    return Path(str(getattr(file, "name", ""))).name or "upload", data


def content(value: Any) -> bytes | None:
    """The bytes of anything that stands for a local file, or None."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return Path(value).read_bytes()
    # Whoever holds a PIL image has imported PIL, so nobody else pays for that import.
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        file = io.BytesIO()
        kept = {"icc_profile": value.info.get("icc_profile"), "exif": value.getexif()}
        if value.mode in _PNG_MODES:
            value.save(file, "PNG", compress_level=1, **kept)
        elif value.mode in ("CMYK", "LAB", "I", "F", "I;16B"):
            value.copy().save(file, "TIFF", **kept)
        else:
            value.convert("RGBA").save(file, "PNG", compress_level=1, **kept)
        return file.getvalue()
    if hasattr(value, "read"):
        return bytes(value.read())
    return None
