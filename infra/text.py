"""Reads a text file that a user saved. A code page is never guessed: on short texts, no detector is right."""

import json
import re

_LINE_BREAK = re.compile(r"\r+\n|\r|\n")
_BINARY = re.compile(r"[\x00-\x08]")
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
        raise _undecodable(name, encoding, before, after) from None
    text = text.removeprefix("\ufeff").rstrip("\x1a\0")  # DOS ends a file with this mark.
    if binary := _BINARY.search(text):
        raise _undecodable(name, encoding, text[: binary.start()], text[binary.start() :])
    return text


def _undecodable(name: str, encoding: str | None, before: str, after: str) -> Undecodable:
    lines = _LINE_BREAK.split(before)
    sample = lines[-1][-_SHOWN_AROUND:] + _LINE_BREAK.split(after[:_SHOWN_AROUND])[0]
    return Undecodable(f"Line {len(lines)} of {name} is not {encoding or 'Unicode'} text: {sample!r}.")
