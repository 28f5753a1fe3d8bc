"""Reads a text file that a user saved. A code page is never guessed: on short texts, no detector is right."""

import json
import re
from contextlib import suppress

_LINE_BREAK = re.compile(r"\r+\n|\r|\n")
_BINARY = re.compile(r"[\x00-\x08\x0e\x0f\x1b]")  # The last three switch alphabets in ISO 2022.
_SHOWN_AROUND = 40


class Undecodable(Exception):
    """Its message shows the line at fault. The caller adds the cure."""


def read_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, or else the `encoding` that was named. Raises Undecodable."""
    codec = encoding or json.detect_encoding(data)
    try:
        text = data.decode(codec)
    except UnicodeDecodeError as fault:
        before = fault.object[: fault.start].decode(codec, "replace")
        after = fault.object[fault.start :][: 4 * _SHOWN_AROUND].decode(codec, "replace")
        raise _undecodable(name, f"is not {encoding or 'Unicode'} text", before, after) from None
    text = text.removeprefix("\ufeff").rstrip("\x1a\0")  # DOS ends a file with this mark.
    if binary := _BINARY.search(text):
        before, after = text[: binary.start()], text[binary.start() :]
        raise _undecodable(name, "holds a control character, as misread or damaged text does", before, after)
    return text


def is_misread_utf8(data: bytes, encoding: str) -> bool:
    """Whether `encoding` would garble a UTF-8 file. Other text is hardly ever valid UTF-8 by chance."""
    with suppress(UnicodeDecodeError):
        text = data.decode("utf-8-sig")
        return not data.isascii() and text != data.decode(encoding, "replace").removeprefix("\ufeff")
    return False


def _undecodable(name: str, fault: str, before: str, after: str) -> Undecodable:
    lines = _LINE_BREAK.split(before)
    sample = lines[-1][-_SHOWN_AROUND:] + _LINE_BREAK.split(after[:_SHOWN_AROUND])[0]
    return Undecodable(f"Line {len(lines)} of {name} {fault}: {sample!r}.")
