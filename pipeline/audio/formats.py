"""The formats that speech is delivered in."""

from typing import Literal

AudioFormat = Literal["wav", "pcm", "flac", "mp3", "opus"]

CONTENT_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
}
