"""Tells a damaged picture file from a sound one that the decoders stumble on."""

import io
import re
import struct
from contextlib import suppress
from typing import Any

from PIL import Image, TiffImagePlugin, TiffTags

JPEG_END = b"\xff\xd9"
_JPEG_FRAME = re.compile(rb"\xff[\xc0-\xc2]")
_JPEG_SCAN = b"\xff\xda"
_JPEG_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_FILLER = b"\xa5\x5a" * 16  # A decoder that still lacks some pixels will make them from these bytes.
_COMMON_TIFF_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, 32773, 32946)
# Values of TIFF's tags Compression, PlanarConfiguration and SampleFormat.
_UNCOMPRESSED = 1
_SEPARATE_PLANES = 2
_UNSIGNED = 1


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


def would_be_garbled(file: Image.Image) -> bool:
    """Whether this is one of the TIFF forms that Pillow decodes into noise, with no error."""
    if not isinstance(file, TiffImagePlugin.TiffImageFile):
        return False
    tags = file.tag_v2
    if tags.get(TiffImagePlugin.COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED:
        return tags.prefix == b"MM" and file.mode in ("I", "F")  # Their bytes are swapped twice.
    has_planes = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == _SEPARATE_PLANES
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
    return has_planes and len(file.getbands()) > 1 and bits > 8  # Each plane is read as if it had 8 bits.


def _coefficients_completed(scan: bytes) -> int:
    """Count the coefficients that a scan finishes. A whole file finishes 64 for each component."""
    components = scan[2]
    first, last, precision = (scan[3 + 2 * components + index] for index in range(3))
    lacks_low_bits = precision & 0x0F
    return 0 if lacks_low_bits else components * (last - first + 1)


def _jpeg_pixels(data: bytes) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as file:
        return file.tobytes()


def _bmp_form(data: bytes) -> str | None:
    header = struct.unpack_from("<2xI4xII10xHII", data)
    file_bytes, pixels_at, header_bytes, bits, compression, pixel_bytes = header
    file_bytes = file_bytes or pixels_at + pixel_bytes  # Some writers leave the file's own length at 0.
    if not header_bytes < file_bytes <= len(data):
        return None
    return f"{bits} bits a pixel, compression {compression}, a header of {header_bytes} bytes"


def _tiff_form(data: bytes, opened: bool) -> str | None:
    tags = _tiff_tags(data)
    kind = "Tile" if "TileOffsets" in tags else "Strip"
    pieces = zip(tags[f"{kind}Offsets"], tags[f"{kind}ByteCounts"], strict=True)
    if any(start + length > len(data) for start, length in pieces):
        return None
    compression = tags.get("Compression", _UNCOMPRESSED)
    remarks = []
    if tags.get("PlanarConfiguration") == _SEPARATE_PLANES:
        remarks.append("a plane for each channel")
    if data.startswith(b"MM") and (not opened or tags.get("SampleFormat", (_UNSIGNED,))[0] != _UNSIGNED):
        remarks.append("big-endian")
    if opened and compression in _COMMON_TIFF_COMPRESSIONS and not remarks:
        return None
    names = {number: name for name, number in TiffTags.lookup(TiffImagePlugin.COMPRESSION).enum.items()}
    bits = tags.get("BitsPerSample", (1,))[0]
    samples = tags.get("SamplesPerPixel", 1)
    pixel = f"{samples} samples of {bits} bits a pixel"
    return ", ".join([pixel, f"compression {names.get(compression, compression)}", *remarks])


def _tiff_tags(data: bytes) -> dict[str, Any]:
    """The first picture's tags, by name."""
    # Pillow knows a BigTIFF only by its little-endian signature, so the byte order is given apart.
    header = b"II+\0" + data[4:16] if b"+" in data[2:4] else data[:8]
    tags = TiffImagePlugin.ImageFileDirectory_v2(header, prefix=data[:2])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    return tags.named()
