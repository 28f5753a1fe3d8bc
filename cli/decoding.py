"""Turns a sheet's bytes into text, and refuses by name a file that is not text."""

import re

from inkmill.cli.remote import Mistake, say
from inkmill.infra.text import read_text

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook (.xlsx, .ods or .numbers)",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"%PDF": "a PDF",
    b"{\\rtf": "a rich text document",
    b"\x1f\x8b": "a gzip archive",
}


def decode(data: bytes, name: str, encoding: str | None) -> str:
    """Return the file's text, with plain newlines. `encoding` is the value of --encoding."""
    for signature, kind in _NOT_TEXT.items():
        if data.startswith(signature):
            raise Mistake(f'{name} is {kind}. Save it as "CSV UTF-8".')
    try:
        if encoding:
            text = data.decode(encoding)
        else:
            text, notice = read_text(data.removesuffix(b"\x1a"), name)
            if notice:
                say(f"{notice} If that is wrong, use --encoding.")
    except LookupError:
        raise Mistake(
            f"--encoding is {encoding}, which is unknown. Try cp1252, cp1251 or shift_jis."
        ) from None
    except UnicodeDecodeError as fault:
        line = data.count(b"\n", 0, fault.start) + 1
        raise Mistake(
            f"Line {line} of {name} is not {fault.encoding}. Name its encoding with --encoding."
        ) from None
    text = text.rstrip("\x1a\0")  # DOS ends a file with this mark.
    if "\0" in text:
        raise Mistake(f"{name} is not text. Send CSV, TSV, JSON Lines, or one prompt a line.")
    return re.sub("\r+\n|\r", "\n", text.replace("\ufeff", ""))
