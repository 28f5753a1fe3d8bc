"""Turns samples into a file of the format, rate and speed that a job asks for. No torch here."""

import io
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from inkmill.pipeline.audio.formats import CONTENT_TYPES, AudioFormat

_UNKNOWN_LENGTH = 0xFFFFFFFF  # what a WAV header says while the file is still being made


class SoundFile:
    """A file in the making. For WAV and PCM, what `since` gives is already the start of the finished one."""

    def __init__(self, audio_format: AudioFormat, model_rate: int, rate: int, speed: float) -> None:
        self.format = audio_format
        self.rate = rate
        self.content_type = CONTENT_TYPES[audio_format]
        self.on_more: Callable[[], None] = lambda: None
        self._speed = speed
        self._header = _wav_header(rate, None) if audio_format == "wav" else b""
        self._data = bytearray(self._header)
        self._resampler: Any = None
        if rate != model_rate:
            import soxr

            self._resampler = soxr.ResampleStream(model_rate, rate, 1)

    def add(self, samples: NDArray[np.float32], last: bool = False) -> None:
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last)
        self._data += (samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes()
        self.on_more()

    def since(self, start: int) -> bytes:
        """The bytes from `start` on, for any thread. The header is held back until sound follows it."""
        return bytes(self._data[start:]) if len(self._data) > len(self._header) else b""

    def finish(self) -> tuple[bytes, float]:
        """The whole file, and how many seconds it lasts."""
        self.add(np.empty(0, dtype=np.float32), last=True)
        samples = np.frombuffer(self._data[len(self._header) :], dtype="<i2")
        if self._speed != 1 and len(samples):
            samples = _stretch(samples, self.rate, self._speed)
        return self._encode(samples), len(samples) / self.rate

    def _encode(self, samples: NDArray[np.int16]) -> bytes:
        if self.format == "pcm":
            return samples.tobytes()
        if self.format == "wav":
            return _wav_header(self.rate, samples.nbytes) + samples.tobytes()
        file = io.BytesIO()
        if self.format == "opus":
            _write_opus(file, samples, self.rate)
        else:
            soundfile.write(file, samples, self.rate, format=self.format)
        return file.getvalue()


def _wav_header(rate: int, nbytes: int | None) -> bytes:
    """A WAV header for one channel of 16-bit samples."""
    whole, samples = (_UNKNOWN_LENGTH, _UNKNOWN_LENGTH) if nbytes is None else (36 + nbytes, nbytes)
    fields = (b"RIFF", whole, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", samples)
    return struct.pack("<4sI8sIHHIIHH4sI", *fields)


def _as_frame(samples: NDArray[np.int16], rate: int) -> Any:
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate = rate
    frame.pts = 0
    return frame


def _stretch(samples: NDArray[np.int16], rate: int, speed: float) -> NDArray[np.int16]:
    """Change the speed and keep the pitch. One filter can at most halve the speed."""
    import av.filter

    graph = av.filter.Graph()
    factors = [speed] if speed >= 0.5 else [0.5, 2 * speed]
    source = graph.add_abuffer(sample_rate=rate, format="s16", layout="mono")
    filters = [graph.add("atempo", str(factor)) for factor in factors]
    graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
    graph.push(_as_frame(samples, rate))
    graph.push(None)
    pieces = [samples[:0]]
    while True:
        try:
            pieces.append(graph.pull().to_ndarray()[0])
        except EOFError:
            return np.concatenate(pieces)


def _write_opus(file: io.BytesIO, samples: NDArray[np.int16], rate: int) -> None:
    """libsndfile gives each Ogg file a random serial number, and the same job must give the same bytes."""
    import av

    with av.open(file, "w", format="ogg", container_options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream("libopus", rate=rate, layout="mono")
        container.start_encoding()
        if len(samples):
            container.mux(stream.encode(_as_frame(samples, rate)))
        container.mux(stream.encode(None))
