import io

import numpy as np
import pytest
import soundfile

from harness.sounds import encode, pitch, tone
from inkmill.pipeline.audio.recordings import RATE, as_plain_wav, decode_recording
from inkmill.pipeline.errors import InputError

MP3 = ("mp3", "libmp3lame")


def id3(size):
    """A tag with a cover of this size."""
    cover = b"\0image/jpeg\0\3\0" + np.random.default_rng(0).bytes(size)
    body = b"APIC" + len(cover).to_bytes(4) + bytes(2) + cover
    return b"ID3\3\0\0" + bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0)) + body


def wav(channels, rate=RATE, subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, np.transpose(channels), rate, subtype, format="wav")
    return file.getvalue()


def variable_rate_with_no_length():
    """Its first packets are by far the largest, so a guess from them is much too short."""
    sound = tone(6)
    sound[:RATE] += np.random.default_rng(0).uniform(-0.4, 0.4, RATE)
    return encode(sound, *MP3, seekable=False, codec_options={"flags": "+qscale", "global_quality": "236"})


def flac_with_no_length():
    data = encode(tone(1.5), "flac", "flac")
    return data[:22] + bytes(4) + data[26:]


FILES = {
    "a variable rate and no length": (6, variable_rate_with_no_length),
    "three files end to end": (6, lambda: encode(tone(2), *MP3) * 3),
    "two rates end to end": (4, lambda: encode(tone(2), *MP3) + encode(tone(2, 16_000), *MP3, rate=16_000)),
    "a large cover and no length": (8, lambda: id3(400_000) + encode(tone(8), *MP3, seekable=False)),
    "FLAC with no length": (1.5, flac_with_no_length),
    "tagged FLAC": (2, lambda: id3(99) + encode(tone(2), "flac", "flac")),
    "tagged AAC": (2, lambda: id3(99) + encode(tone(2), "adts", "aac")),
    "M4A": (2, lambda: encode(tone(2, 44_100), "mp4", "aac", rate=44_100)),
    "WebM from a browser": (2, lambda: encode(tone(2, 48_000), "webm", "libopus", 48_000, seekable=False)),
    "Ogg": (2, lambda: encode(tone(2), "ogg", "libopus")),
    "the longest MP3": (30, lambda: encode(tone(30), *MP3, seekable=False)),
    "a channel that is inverted": (2, lambda: wav([tone(2), -tone(2)])),
    "a channel that nearly cancels": (2, lambda: wav([tone(2, 48_000), -0.9 * tone(2, 48_000)], 48_000)),
    "eight channels": (2, lambda: wav([tone(2)] * 8, subtype="PCM_24")),
    "floats": (2, lambda: wav([tone(2)], subtype="FLOAT")),
    "bytes": (2, lambda: wav([tone(2)], subtype="PCM_U8")),
}


@pytest.mark.parametrize("case", FILES)
def test_a_recording_is_heard_whole_however_it_was_saved(case):
    seconds, make = FILES[case]
    samples = decode_recording(make())
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.25)
    assert pitch(samples[-RATE:], RATE) == pytest.approx(500, abs=2)
    assert samples[-RATE:].std() == pytest.approx(tone(1).std(), rel=0.15)


def test_an_upstream_gets_what_we_would_hear():
    data = variable_rate_with_no_length()
    theirs, _ = soundfile.read(io.BytesIO(as_plain_wav(data)))
    np.testing.assert_allclose(theirs, decode_recording(data).clip(-1, 1), atol=1e-4)


REFUSED = {
    "zeros": ("is silent", lambda: wav([tone(2) * 0])),
    "an offset with dither": ("is silent", lambda: wav([0.1 + tone(2) / 10_000])),
    "short": ("lasts 0.5 s", lambda: wav([tone(0.5)])),
    "long": ("more than 30 s", lambda: encode(tone(31), "flac", "flac", seekable=False)),
    "not numbers": ("not numbers", lambda: wav([tone(2) * np.nan], subtype="FLOAT")),
    "a tag alone": ("damaged", lambda: id3(99)),
    "half a tag": ("damaged", lambda: b"ID3\3"),
    "cut M4A": ("damaged", lambda: encode(tone(2), "mp4", "aac")[:60]),
    "cut FLAC": ("damaged", lambda: encode(tone(2), "flac", "flac")[:60]),
    "text": ("not a recording", lambda: b"Good morning."),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_holds_no_voice_is_refused_with_the_cause(case):
    cause, make = REFUSED[case]
    with pytest.raises(InputError, match=f"ref_audio .*{cause}"):
        decode_recording(make())
