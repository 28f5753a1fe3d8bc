"""Encodes and decodes the files that travel inside JSON, as data URLs or as bare base64."""

import base64
import binascii
from urllib.parse import unquote_to_bytes

from inkmill.pipeline.errors import InputError, InputTooLarge
from inkmill.pipeline.validation import shown

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f\v"


def data_url(data: bytes, content_type: str) -> str:
    return f"data:{content_type};base64,{base64.b64encode(data).decode()}"


def decode_inline(source: str, param: str, max_bytes: int) -> bytes:
    """The bytes of a data URL, or of base64 that may be wrapped, unpadded or URL-safe.

    A data URL's media type is ignored, because the bytes say what they are. Raises InputError.
    """
    text = source.strip().removeprefix("\ufeff")
    is_base64 = True
    if text[:5].lower() == "data:":
        header, comma, text = text.partition(",")
        if not comma:
            raise InputError(
                f"{param} is {shown(source)}, a data URL with no comma. "
                "It should look like data:image/png;base64,iVBOR...",
                param=param,
            )
        is_base64 = "base64" in (part.strip() for part in header.lower().split(";", 16))
    try:
        data = _base64(text, param, max_bytes) if is_base64 else _unquote(text, param, max_bytes)
    except (binascii.Error, UnicodeError):
        raise InputError(
            f"{param} is {shown(source)}, which is not valid base64. Send a data URL, base64, an http(s) URL "
            "or job:ID; the server cannot read a path on your machine.",
            param=param,
        ) from None
    if not data:
        raise InputError(f"{param} is empty. Send a data URL, base64, an http(s) URL or job:ID.", param=param)
    check_size(len(data), param, max_bytes)
    return data


def check_size(size_bytes: int, param: str, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise InputTooLarge(
            f"{param} is {size_bytes:,} bytes, but a file may be at most {max_bytes:,}.", param=param
        )


def _base64(text: str, param: str, max_bytes: int) -> bytes:
    letters = _unquote(text, param, 2 * max_bytes + 4) if "%" in text else text.encode("ascii")
    letters = letters.translate(_URL_SAFE_TO_STANDARD, _WHITESPACE).rstrip(b"=")
    check_size(len(letters) * 3 // 4, param, max_bytes)
    return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)


def _unquote(text: str, param: str, max_bytes: int) -> bytes:
    check_size(len(text) - 2 * text.count("%"), param, max_bytes)
    # It is decoded in pieces to save memory, because the library makes an object for every escape.
    pieces = []
    start = 0
    while start < len(text):
        end = start + (1 << 16)
        escape = text.find("%", end - 2, end)
        end = end if escape < 0 else escape
        pieces.append(unquote_to_bytes(text[start:end]))
        start = end
    return b"".join(pieces)
