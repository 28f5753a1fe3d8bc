"""A PNG encoder with one filter and a fast deflate. benchmarks/README.md has the measurements behind it."""

import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGBA = 6
_FILTER_UP = 2
_ZLIB_HEADER = b"\x78\x01"
_PIECE_BYTES = 2**18  # A sixteenth of a 1024x1024 picture.
_COMPRESSORS = ThreadPoolExecutor(16, "png")  # Its threads start when they are first needed.


def encode_png(pixels: NDArray[np.uint8], *, xmp: bytes, text: dict[str, str]) -> bytes:
    """An 8-bit RGBA file from `pixels` [height, width, 4]. All the heavy calls release the GIL."""
    height, width, _ = pixels.shape
    notes = {keyword: value.encode() for keyword, value in text.items()} | {"XML:com.adobe.xmp": xmp}
    chunks = [
        (b"IHDR", [struct.pack(">IIBBBBB", width, height, 8, _RGBA, 0, 0, 0)]),
        *((b"iTXt", [keyword.encode(), bytes(5), value]) for keyword, value in notes.items()),
        (b"IDAT", _compress(pixels.reshape(height, -1))),
        (b"IEND", []),
    ]
    parts = [_SIGNATURE]
    for kind, body in chunks:
        checksum = zlib_ng.crc32(kind)
        for piece in body:
            checksum = zlib_ng.crc32(piece, checksum)
        parts += [struct.pack(">I", sum(map(len, body))), kind, *body, struct.pack(">I", checksum)]
    return b"".join(parts)  # This is the only copy, since each copy of a large file costs milliseconds.


def _compress(rows: NDArray[np.uint8]) -> list[bytes]:
    """Large pictures are compressed in pieces, on several threads. The pieces never depend on the machine."""
    lines = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    piece_rows = max(1, _PIECE_BYTES // rows.shape[1])
    starts = range(0, len(rows), piece_rows)

    def piece(start: int) -> bytes:
        end = min(start + piece_rows, len(rows))
        _filter_up(rows, lines, start, end)
        deflater = zlib_ng.compressobj(1, wbits=-zlib_ng.MAX_WBITS, strategy=zlib_ng.Z_RLE)
        ending = zlib_ng.Z_FINISH if end == len(rows) else zlib_ng.Z_SYNC_FLUSH
        return deflater.compress(lines[start:end].data) + deflater.flush(ending)

    pieces = list(_COMPRESSORS.map(piece, starts) if len(starts) > 1 else map(piece, starts))
    checksum = struct.pack(">I", zlib_ng.adler32(lines.data))
    return [_ZLIB_HEADER, *pieces, checksum]


def _filter_up(rows: NDArray[np.uint8], lines: NDArray[np.uint8], start: int, end: int) -> None:
    """Write each of those rows as its filter's number, then its difference from the row above."""
    lines[start:end, 0] = _FILTER_UP
    if start == 0:
        lines[0, 1:] = rows[0]
        start = 1
    np.subtract(rows[start:end], rows[start - 1 : end - 1], out=lines[start:end, 1:])
