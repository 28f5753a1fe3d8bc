import io
import random
import wave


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
