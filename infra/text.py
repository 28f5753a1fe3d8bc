"""Reads a text file that a user saved, in whichever common encoding."""

import re

import chardet

# With no such list, chardet takes short Western texts for rarer encodings, and garbles them.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1251", "cp932", "cp949", "gb18030"),
)
_SAMPLE = re.compile(r".{0,10}[^\x00-\x7f].{0,20}")


def read_text(data: bytes, name: str) -> tuple[str, str | None]:
    """The text, and a notice for the user unless it was Unicode. Raises UnicodeDecodeError."""
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    encoding = (
        found["encoding"] or "utf-8"
    )  # It names none for text that begins like a picture, as "BMW" does.
    text = data.decode(encoding)
    if encoding.startswith("utf") or text.isascii():
        return text, None
    sample = next(_SAMPLE.finditer(text))[0]
    return text, f"Reading {name} as {encoding}, as in {sample.strip()!r}."
