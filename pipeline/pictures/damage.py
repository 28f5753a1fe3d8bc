"""Tells a damaged picture file from a sound one that the decoders stumble on."""

import io
import re
import struct
from contextlib import suppress

from PIL import Image, TiffImagePlugin, TiffTags

JPEG_END = b"\xff\xd9"
_JPEG_FRAME = re.compile(rb"\xff[\xc0-\xc2]")
_JPEG_SCAN = b"\xff\xda"
_JPEG_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_FILLER = b"\xa5\x5a" * 16  # A decoder takes it for pixels if it still wants any.
_COMMON_TIFF_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, 32773, 32946)


def with_jpeg_end(data: bytes) -> bytes | None:
    """A JPEG with its end marker put back, or None if it lacks more than that.

    Given an early end marker, a decoder fills the rest with grey and reports nothing. So the file is decoded
    with two different endings: if it is whole, no pixel depends on the ending.
    """
    body = data.removesuffix(b"\xff")
    with suppress(OSError, SyntaxError, IndexError):
        frame = _JPEG_FRAME.split(body)[-1]  # An earlier one is a thumbnail's.
        header, *scans = frame.split(_JPEG_SCAN)
        next_restart = bytes([0xFF, 0xD0 + len(_JPEG_RESTART.findall(scans[-1])) % 8])
        other_ending = _FILLER + next_restart + _FILLER + JPEG_END
        has_all_scans = sum(map(_coefficients_completed, scans)) >= 64 * header[7]
        if has_all_scans and _jpeg_pixels(body + JPEG_END) == _jpeg_pixels(body + other_ending):
            return body + JPEG_END
    return None


def unread_form(data: bytes, format_name: str, *, opened: bool) -> str | None:
    """What is unusual about a BMP or TIFF file that is whole but failed to decode. None if it seems damaged.

    `opened` says that the decoder understood its header, and failed on its pixels.
    """
    with suppress(KeyError, TypeError, ValueError, SyntaxError, OSError, struct.error):
        if format_name == "BMP" and not opened:
            return _bmp_form(data)
        if format_name == "TIFF":
            return _tiff_form(data, opened)
    return None


def _coefficients_completed(scan: bytes) -> int:
    """Each component has 64 coefficients, which a progressive file spreads over several scans."""
    components = scan[2]
    first, last, precision = (scan[3 + 2 * components + index] for index in range(3))
    lacks_low_bits = precision & 0x0F
    return 0 if lacks_low_bits else components * (last - first + 1)


def _jpeg_pixels(data: bytes) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as file:
        return file.tobytes()


def _bmp_form(data: bytes) -> str | None:
    file_bytes, header_bytes, bits, compression = struct.unpack_from("<2xI8xI10xHI", data)
    if not header_bytes < file_bytes <= len(data):
        return None
    return f"{bits} bits a pixel, compression {compression}, a header of {header_bytes} bytes"


def _tiff_form(data: bytes, opened: bool) -> str | None:
    is_big = b"+" in data[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if is_big else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    named = tags.named()
    kind = "Tile" if "TileOffsets" in named else "Strip"
    pieces = zip(named[f"{kind}Offsets"], named[f"{kind}ByteCounts"], strict=True)
    compression = named.get("Compression", 1)
    if any(start + length > len(data) for start, length in pieces):
        return None
    if opened and compression in _COMMON_TIFF_COMPRESSIONS:
        return None
    names = {number: name for name, number in TiffTags.lookup(TiffImagePlugin.COMPRESSION).enum.items()}
    bits = named.get("BitsPerSample", (1,))[0]
    samples = named.get("SamplesPerPixel", 1)
    return f"{samples} samples of {bits} bits a pixel, compression {names.get(compression, compression)}"
