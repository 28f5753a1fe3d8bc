"""Changes the speed of a sound and compresses it, a piece at a time. How it is cut changes no byte."""

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from inkmill.pipeline.audio.formats import AudioFormat
from inkmill.pipeline.pictures.write import AI_GENERATED

_MOST_BIT_RATE = 64_000


class _Recipe(NamedTuple):
    container: str
    container_options: dict[str, str]
    codec: str
    codec_options: dict[str, str]


# An MP3 has a constant bit rate, so that players can tell its length with no header. Its packets share
# no bits (the reservoir), because LiveKit's decoder drops the first one.
_RECIPES = {
    "mp3": _Recipe("mp3", {"write_xing": "0"}, "libmp3lame", {"compression_level": "7", "reservoir": "0"}),
    "aac": _Recipe("adts", {"write_id3v2": "1"}, "aac", {"aac_coder": "fast"}),
    "opus": _Recipe("ogg", {"page_duration": "80000"}, "libopus", {"compression_level": "5"}),
    "flac": _Recipe("flac", {}, "flac", {}),
}
# Without bitexact, each Ogg file would get a random serial number.
_STREAMING = {"fflags": "+bitexact", "flush_packets": "1", "metadata_header_padding": "0"}


class Stretcher:
    """Changes the speed and keeps the pitch."""

    def __init__(self, rate: int, speed: float) -> None:
        self._rate = rate
        self._position = 0
        self._graph = graph = av.filter.Graph()
        graph.threads = 1
        factors = [speed]
        if speed < 0.5:  # One filter can at most halve the speed.
            factors = [0.5, 2 * speed]
        source = graph.add_abuffer(sample_rate=rate, format="s16", layout="mono")
        filters = [graph.add("atempo", str(factor)) for factor in factors]
        graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()

    def stretch(self, samples: NDArray[np.int16], last: bool) -> NDArray[np.int16]:
        if len(samples):
            self._graph.push(_as_frame(samples, self._rate, self._position))
            self._position += len(samples)
        if last:
            self._graph.push(None)
        pieces = [samples[:0]]
        with suppress(BlockingIOError, EOFError):
            while True:
                pieces.append(self._graph.pull().to_ndarray()[0])
        return np.concatenate(pieces)


class Compressor:
    """Gives `write` the header at once, and each packet as soon as it is full. It never goes back."""

    def __init__(
        self, audio_format: AudioFormat, rate: int, comment: str, write: Callable[[bytes], None]
    ) -> None:
        recipe = _RECIPES[audio_format]
        self._rate = rate
        self._position = 0
        sink: Any = SimpleNamespace(write=write)
        options = _STREAMING | recipe.container_options
        self._container = av.open(sink, "w", format=recipe.container, container_options=options)
        self._container.metadata.update(comment=comment, DigitalSourceType=AI_GENERATED)
        stream: Any = self._container.add_stream(
            recipe.codec, rate, options=dict(recipe.codec_options), layout="mono"
        )
        self._stream = stream
        self._stream.bit_rate = min(4 * rate, _MOST_BIT_RATE)
        self._container.start_encoding()

    def add(self, samples: NDArray[np.int16], last: bool) -> None:
        if len(samples):
            self._container.mux(self._stream.encode(_as_frame(samples, self._rate, self._position)))
            self._position += len(samples)
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()


def _as_frame(samples: NDArray[np.int16], rate: int, position: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate = rate
    frame.pts = position
    return frame
