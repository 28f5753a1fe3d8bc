"""Tells a damaged picture file from a sound one that the decoders stumble on."""

import io
import re
from contextlib import suppress

from PIL import Image, TiffImagePlugin

JPEG_END = b"\xff\xd9"
_JPEG_FRAME = re.compile(rb"\xff[\xc0-\xc2]")
_JPEG_SCAN = b"\xff\xda"
_JPEG_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_FILLER = b"\xa5\x5a" * 16  # A decoder that still lacks some pixels will make them from these bytes.
# Values of TIFF's tags Compression and PlanarConfiguration.
_UNCOMPRESSED = 1
_SEPARATE_PLANES = 2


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


def garbled_form(file: Image.Image) -> str | None:
    """The name of this file's form, if it is a TIFF that Pillow would decode into noise, with no error."""
    if not isinstance(file, TiffImagePlugin.TiffImageFile):
        return None
    tags = file.tag_v2
    if tags.get(TiffImagePlugin.COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED:
        is_swapped_twice = tags.prefix == b"MM" and file.mode in ("I", "F")
        return "compressed and big-endian" if is_swapped_twice else None
    has_planes = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == _SEPARATE_PLANES
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
    if has_planes and len(file.getbands()) > 1 and bits > 8:  # Each plane is read as if it had 8 bits.
        return f"a plane for each channel, of {bits} bits"
    return None


def _coefficients_completed(scan: bytes) -> int:
    """Count the coefficients that a scan finishes. A whole file finishes 64 for each component."""
    components = scan[2]
    first, last, precision = (scan[3 + 2 * components + index] for index in range(3))
    lacks_low_bits = precision & 0x0F
    return 0 if lacks_low_bits else components * (last - first + 1)


def _jpeg_pixels(data: bytes) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as file:
        return file.tobytes()
