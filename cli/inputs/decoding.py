"""Turns a file's bytes into text, and refuses by name a file that is not text."""

import argparse
import re

from inkmill.cli.remote import Mistake
from inkmill.infra.text import Undecodable, is_misread_utf8, read_text

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook (.xlsx, .ods or .numbers)",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"%PDF": "a PDF",
    b"{\\rtf": "a rich text document",
    b"\x1f\x8b": "a gzip archive",
}


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding",
        type=_known_encoding,
        help="Needed for text that is not Unicode: cp1252, cp1251, shift_jis, ...",
    )


def decode(data: bytes, name: str, encoding: str | None) -> str:
    """Return the file's text, with plain newlines. `encoding` is the value of --encoding."""
    for signature, kind in _NOT_TEXT.items():
        if data.startswith(signature):
            raise Mistake(f'{name} is {kind}. Save it as "CSV UTF-8".')
    if encoding and is_misread_utf8(data, encoding):
        raise Mistake(f"{name} is UTF-8, which --encoding {encoding} would garble. Leave that flag out.")
    try:
        text = read_text(data, name, encoding)
    except Undecodable as fault:
        raise Mistake(
            f"{fault} Name its encoding, with --encoding cp1252 or the like, "
            'or save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'
        ) from None
    return re.sub("\r+\n|\r", "\n", text.replace("\ufeff", ""))


def _known_encoding(name: str) -> str:
    try:
        b"text".decode(name, "replace")
    except (LookupError, ValueError):
        message = f"it is {name!r}, which is unknown. Try cp1252, cp1251 or shift_jis"
        raise argparse.ArgumentTypeError(message) from None
    return name
