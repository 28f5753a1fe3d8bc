"""A PNG encoder with one filter and a fast deflate. docs/pictures.md has the measurements behind it."""

import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGBA = 6
_FILTER_UP = 2
_ZLIB_HEADER = b"\x78\x01"
_PIECE_BYTES = 2**19 + 2**10  # An eighth of a 1024x1024 picture, with its filters' numbers.
_COMPRESSORS = ThreadPoolExecutor(8, "png")  # Its threads start when they are first needed.


def encode_png(pixels: NDArray[np.uint8], *, xmp: bytes, text: dict[str, str]) -> bytes:
    """An 8-bit RGBA file from `pixels` [height, width, 4]. All the heavy calls release the GIL."""
    height, width, _ = pixels.shape
    notes = {keyword: value.encode() for keyword, value in text.items()} | {"XML:com.adobe.xmp": xmp}
    chunks = [
        (b"IHDR", struct.pack(">IIBBBBB", width, height, 8, _RGBA, 0, 0, 0)),
        *((b"iTXt", keyword.encode() + b"\0" * 5 + value) for keyword, value in notes.items()),
        (b"IDAT", _deflate(filter_up(pixels))),
        (b"IEND", b""),
    ]
    parts = [_SIGNATURE]
    for kind, body in chunks:
        checksum = zlib_ng.crc32(body, zlib_ng.crc32(kind))
        parts += [struct.pack(">I", len(body)), kind, body, struct.pack(">I", checksum)]
    return b"".join(parts)


def filter_up(pixels: NDArray[np.uint8]) -> bytes:
    """Each row as its filter's number, then its difference from the row above."""
    rows = pixels.reshape(len(pixels), -1)
    lines = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    lines[:, 0] = _FILTER_UP
    lines[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=lines[1:, 1:])
    return lines.tobytes()


def _deflate(lines: bytes) -> bytes:
    """Large pictures are compressed in pieces, on several threads. The pieces never depend on the machine."""
    starts = range(0, len(lines), _PIECE_BYTES)

    def piece(start: int) -> bytes:
        deflater = zlib_ng.compressobj(1, wbits=-zlib_ng.MAX_WBITS, strategy=zlib_ng.Z_RLE)
        ending = zlib_ng.Z_FINISH if start == starts[-1] else zlib_ng.Z_SYNC_FLUSH
        return deflater.compress(memoryview(lines)[start : start + _PIECE_BYTES]) + deflater.flush(ending)

    pieces = _COMPRESSORS.map(piece, starts) if len(starts) > 1 else map(piece, starts)
    checksum = struct.pack(">I", zlib_ng.adler32(lines))
    return b"".join([_ZLIB_HEADER, *pieces, checksum])
