"""Decodes the recording of a voice to clone. Only its sound counts, whatever its header says of it."""

import io
import re
import wave
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.pictures.sniff import other_kind, picture_format

if TYPE_CHECKING:
    from av import AudioFrame

RATE = 24_000

# How each format begins, and FFmpeg's name for it. No other of its parsers ever sees a caller's file.
_FORMATS = {
    rb"(RIFF|RF64)....WAVE": "wav",
    rb"fLaC": "flac",
    rb"OggS": "ogg",
    rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "mp3",
    rb"\xff[\xf0\xf1\xf8\xf9]": "aac",
    rb"....ftyp": "mp4",
    rb"\x1a\x45\xdf\xa3": "webm",
}
_LEAST_SECONDS = 1
_MOST_SECONDS = 30
_PADDING_SECONDS = 0.25  # that an encoder may have added
_MOST_VALUES = 24_000_000  # of all channels together: 30 s of stereo at 384 kHz
_SILENCE = 3e-4  # -70 dB, ten times the noise of 16 bits
_CANCELED = 0.4  # A mix has half the level of its loudest channel even if the other one is silent.


class _Unusable(Exception):
    """Its message is the rest of a sentence about the recording."""


def decode_recording(data: bytes, param: str = "input.ref_audio") -> NDArray[np.float32]:
    """One channel at RATE. Raises InputError."""
    try:
        return _decode(data)
    except _Unusable as fault:
        formats = "WAV, FLAC, Ogg, MP3, M4A, AAC or WebM"
        message = f"{param} {fault}. Send {_LEAST_SECONDS} to {_MOST_SECONDS} s of speech, as {formats}."
        raise InputError(message, param=param, code="invalid_audio") from None


def _decode(data: bytes) -> NDArray[np.float32]:
    import av
    import soxr

    stretches = [np.empty(0, dtype=np.float32)]
    try:
        # Files that were joined end to end may differ in their rates and channels.
        for (rate, channels, _), frames in groupby(_frames(data), _shape):
            to_floats = av.AudioResampler("flt")
            pieces = [piece.to_ndarray()[0] for frame in frames for piece in to_floats.resample(frame)]
            samples = _mixed(np.concatenate(pieces, dtype=np.float32).reshape(-1, channels))
            if rate != RATE:
                samples = soxr.resample(samples, rate, RATE)
            stretches.append(samples)
    except av.FFmpegError:
        raise _Unusable("is truncated or damaged") from None
    samples = np.concatenate(stretches)
    if len(stretches) == 1:
        raise _Unusable("is truncated or damaged, or has no sound")
    if len(samples) < _LEAST_SECONDS * RATE:
        raise _Unusable(f"lasts {len(samples) / RATE:.1f} s")
    if samples.std() < _SILENCE:
        raise _Unusable("is silent, so it has no voice to clone")
    return samples


def as_plain_wav(data: bytes) -> bytes:
    """The recording in a form that any other program reads as we do. Raises InputError."""
    samples = decode_recording(data)[: _MOST_SECONDS * RATE]
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, len(samples), "NONE", ""))
        writer.writeframes((samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
    return file.getvalue()


def _frames(data: bytes) -> Iterator["AudioFrame"]:
    """It stops at the limits, so a small file that holds hours is refused quickly."""
    import av

    name, data = _identify(data)
    seconds = 0.0
    values = 0
    with av.open(io.BytesIO(data), "r", format=name, metadata_errors="ignore") as container:
        if not container.streams.audio:
            return
        for packet in container.demux(container.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if name in ("mp3", "aac"):  # These may have a tag between any two packets.
                    continue
                raise
            for frame in frames:
                seconds += frame.samples / frame.sample_rate
                values += frame.samples * frame.layout.nb_channels
                if seconds > _MOST_SECONDS + _PADDING_SECONDS:
                    raise _Unusable(f"lasts more than {_MOST_SECONDS} s")
                if values > _MOST_VALUES:
                    raise _Unusable("has too many channels for its sample rate")
                frame.pts = None
                yield frame


def _identify(data: bytes) -> tuple[str, bytes]:
    """The format, and the file without the ID3 tag that taggers put in front of any of them."""
    tagged = data.startswith(b"ID3")
    if tagged:
        size = sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=False))
        data = data[10 + size :]
    elif picture_format(data):
        raise _Unusable("is a picture, not a recording")
    for pattern, name in _FORMATS.items():
        if re.match(pattern, data, re.DOTALL):
            return name, data
    if tagged:  # Padding or another tag follows, which the MP3 parser skips.
        return "mp3", data
    raise _Unusable(f"is {other_kind(data)}, not a recording")


def _shape(frame: "AudioFrame") -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name + frame.layout.name


def _mixed(channels: NDArray[np.float32]) -> NDArray[np.float32]:
    """The mean of [samples, channels]. If they cancel, as when one is wired backwards, the loudest."""
    if not np.isfinite(channels).all():
        raise _Unusable("holds samples that are not numbers")
    mix: NDArray[np.float32] = channels.mean(axis=1)
    levels = channels.std(axis=0)
    if mix.std() < _CANCELED * levels.max():
        return channels[:, levels.argmax()].copy()
    return mix
