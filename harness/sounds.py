import io
import random
import wave
from types import SimpleNamespace

import av
import numpy as np


def tone(seconds, rate=24_000):
    """500 Hz, at half the full level."""
    return (np.sin(2 * np.pi * 500 * np.arange(int(seconds * rate)) / rate) / 2).astype(np.float32)


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def encode(samples, container, codec, rate=24_000, seekable=True, codec_options=None):
    """A file that is not `seekable` has no length in its header, like one that was written to a pipe."""
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    file = io.BytesIO()
    with av.open(file if seekable else SimpleNamespace(write=file.write), "w", format=container) as out:
        stream = out.add_stream(codec, rate, codec_options, layout="mono")
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def decode(data):
    with av.open(io.BytesIO(data)) as file:
        [stream] = file.streams.audio
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(stream)])
        tags = {name.lower(): value for name, value in (file.metadata | stream.metadata).items()}
        return SimpleNamespace(
            samples=samples, rate=stream.rate, seconds=len(samples) / stream.rate, tags=tags
        )


def wav(seed, seconds=0.5):
    """Make a WAV file of noise."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 24_000, 0, "NONE", ""))
        writer.writeframes(random.Random(seed).randbytes(int(seconds * 24_000) * 2))
    return file.getvalue()


def unsized(data):
    """The same file as it is streamed, before its length is known."""
    return data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
