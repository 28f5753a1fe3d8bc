"""The formats that speech is delivered in."""

from typing import Literal

AudioFormat = Literal["wav", "pcm", "flac", "mp3", "opus", "aac"]

CONTENT_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
}
MOST_HEADER_BYTES = 1024  # A file's lengths stand within this many bytes of its start.
FLAC_LENGTH = slice(22, 26)  # The count of samples, in the STREAMINFO block.


def without_lengths(opening: bytes) -> bytes:
    """A file's first bytes, with zeros for the lengths, which are known only once the file is whole."""
    places = []
    if opening.startswith(b"fLaC"):
        places.append(FLAC_LENGTH.start)
    elif opening.startswith(b"RIFF"):
        chunk = 12
        while chunk < len(opening) and not opening.startswith(b"data", chunk):
            chunk += 8 + int.from_bytes(opening[chunk + 4 : chunk + 8], "little")
        places += [4, chunk + 4]
    masked = bytearray(opening)
    for place in places:
        masked[place : place + 4] = bytes(4)
    return bytes(masked[: len(opening)])
