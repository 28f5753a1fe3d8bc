"""Checks and decodes the recording of a voice to clone. No torch here."""

import io
import re

import numpy as np
import soundfile
from numpy.typing import NDArray

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.pictures.sniff import other_kind, picture_format

_MEASURED = {
    rb"RIFF....WAVE": "audio/wav",
    rb"fLaC": "audio/flac",
    rb"OggS": "audio/ogg",
    rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "audio/mpeg",
}
# libsndfile cannot read these, so they are judged only where they are decoded.
_UNMEASURED = {
    rb"....ftyp": "audio/mp4",
    rb"\x1a\x45\xdf\xa3": "audio/webm",
    rb"\xff[\xf0\xf1\xf8\xf9]": "audio/aac",
}
_REFERENCE_SECONDS = (1, 30)


def audio_type(data: bytes) -> str:
    for pattern, content_type in (_MEASURED | _UNMEASURED).items():
        if re.match(pattern, data, re.DOTALL) and not picture_format(data):
            return content_type
    raise _bad_recording(f"is {'a picture' if picture_format(data) else other_kind(data)}, not a recording")


def check_recording(data: bytes) -> None:
    if audio_type(data) in _UNMEASURED.values():
        return
    try:
        seconds = soundfile.info(io.BytesIO(data)).duration
    except soundfile.SoundFileError:
        raise _bad_recording("is truncated or damaged") from None
    _check_length(seconds)


def decode_recording(data: bytes, rate: int) -> NDArray[np.float32]:
    """One channel at `rate`. Raises InputError."""
    check_recording(data)
    if audio_type(data) in _UNMEASURED.values():
        channels, own_rate = _decode_with_ffmpeg(data)
    else:
        try:
            channels, own_rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
        except soundfile.SoundFileError:
            raise _bad_recording("is truncated or damaged") from None
    _check_length(len(channels) / own_rate)
    samples: NDArray[np.float32] = channels.mean(axis=1)
    if not np.isfinite(samples).all():
        raise _bad_recording("holds samples that are not numbers")
    if own_rate != rate:
        import soxr

        samples = soxr.resample(samples, own_rate, rate)
    return samples


def _decode_with_ffmpeg(data: bytes) -> tuple[NDArray[np.float32], int]:
    import av

    rate = 48_000
    resampler = av.AudioResampler("fltp", "mono", rate)
    pieces = [np.empty((1, 0), dtype=np.float32)]
    length = 0
    try:
        # The format is named, so that no other of FFmpeg's parsers ever sees a caller's file.
        with av.open(io.BytesIO(data), "r", format=audio_type(data).removeprefix("audio/")) as container:
            for frame in container.decode(audio=0):
                for piece in resampler.resample(frame):
                    pieces.append(np.asarray(piece.to_ndarray(), dtype=np.float32))
                    length += piece.samples
                if length > (_REFERENCE_SECONDS[1] + 1) * rate:
                    break
            else:
                return np.concatenate(pieces, axis=1).T, rate
    except (av.FFmpegError, IndexError, ValueError):
        raise _bad_recording("is truncated or damaged, or has no sound") from None
    raise _bad_recording("lasts too long")


def _check_length(seconds: float) -> None:
    least, most = _REFERENCE_SECONDS
    if not least <= seconds <= most:
        raise _bad_recording(f"lasts {seconds:,.1f} s")


def _bad_recording(fault: str) -> InputError:
    least, most = _REFERENCE_SECONDS
    return InputError(
        f"input.ref_audio {fault}. Send {least} to {most} s of WAV, FLAC, Ogg, MP3, M4A, AAC or WebM.",
        param="input.ref_audio",
        code="invalid_audio",
    )
