import base64
import io
import threading
import wave

import pytest
import soundfile

from harness.omni import Twist, samples
from tests.pipeline.forwarded.models import recording, submit

BROKE = {"type": "speech.audio.error", "error": {"message": "Oops.", "code": 500, "partial_audio": True}}


def speak(openai, text, **options):
    return openai.audio.speech.with_streaming_response.create(
        model="preset", voice="Ryan", input=text, extra_body={"seed": 5, "language": "english"}, **options
    )


def test_the_first_audio_is_heard_before_the_upstream_ends_and_the_whole_file_is_kept(front, omni, openai):
    go_on = threading.Event()
    text = omni.twist("Good morning.", Twist(hold=go_on))
    with speak(openai, text) as response:
        chunks = response.iter_bytes()
        heard = next(chunks)
        [call] = omni.heard(text)
        assert len(heard) > 44
        assert not call.finished
        go_on.set()
        heard += b"".join(chunks)

    job = front.finish(response.headers["x-job-id"])
    with wave.open(io.BytesIO(front.download(job))) as kept:
        assert kept.getnframes() == len(samples(5))
        assert kept.readframes(len(samples(5))) == heard[44:] == samples(5).tobytes()
    assert job["output"][0]["duration_seconds"] == 0.5
    assert {"voice": "ryan", "language": "English", "task_type": "CustomVoice"}.items() <= call.fields.items()


@pytest.mark.parametrize("twist", [{"cut": True}, {"ending": []}, {"ending": [BROKE]}], ids=str)
def test_a_retry_does_not_replay_what_a_listener_has_heard(front, omni, openai, twist):
    go_on = threading.Event()
    text = omni.twist(f"Once, despite {twist}.", Twist(hold=go_on, **twist))
    with speak(openai, text, response_format="pcm") as response:
        chunks = response.iter_bytes()
        heard = next(chunks)
        go_on.set()
        heard += b"".join(chunks)

    assert heard == samples(5).tobytes()
    assert front.finish(response.headers["x-job-id"])["attempts"] == 2


@pytest.mark.parametrize(
    ("options", "container"),
    [
        ({"response_format": "mp3"}, "MP3"),
        ({"response_format": "flac"}, "FLAC"),
        ({"response_format": "opus"}, "OGG"),
        ({"speed": 1.5}, "WAV"),
    ],
)
def test_what_the_upstream_cannot_stream_comes_whole(openai, options, container):
    with speak(openai, "All at once.", **options) as response:
        about = soundfile.info(io.BytesIO(response.read()))
    assert (about.format, about.duration) == (container, pytest.approx(0.5, abs=0.1))


def test_a_voice_is_designed_from_a_description(front, omni):
    job = submit(
        front, "design", prompt="Designed.", instructions="Old and hoarse", voice="alloy", sample_rate="8000"
    )
    job = front.finish(job)

    fields = omni.heard("Designed.")[0].fields
    assert (fields["task_type"], fields["instructions"], "voice" in fields) == (
        "VoiceDesign",
        "Old and hoarse",
        False,
    )
    assert job["warnings"] == ["input.voice has no effect on a designed or cloned voice."]
    assert job["output"][0]["sample_rate"] == 8000


def test_a_voice_is_cloned_from_the_bytes_of_a_recording_and_never_from_its_address(front, omni):
    sound = recording(kind="FLAC")
    link = front.receiver.serve("/voice", base64.b64decode(sound))
    front.finish(submit(front, "clone", prompt="Cloned.", ref_audio=link, ref_text="Testing."))

    wanted = {"task_type": "Base", "ref_audio": f"data:audio/flac;base64,{sound}", "ref_text": "Testing."}
    assert wanted.items() <= omni.heard("Cloned.")[0].fields.items()


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("preset", {}),
        ("preset", {"output_format": "flac"}),
        ("clone", {"ref_audio": recording(), "ref_text": "Testing."}),
    ],
    ids=["streamed", "whole", "cloned"],
)
def test_speech_that_used_all_its_tokens_succeeds_and_says_that_it_was_cut(front, model, fields):
    cut, whole = (submit(front, model, prompt="On and on.", max_new_tokens=cap, **fields) for cap in (5, 50))
    cut, whole = front.finish(cut), front.finish(whole)
    assert (cut["output"][0]["truncated"], cut["attempts"]) == (True, 1)
    assert any("max_new_tokens" in warning for warning in cut["warnings"])
    assert ("truncated" in whole["output"][0], whole["warnings"]) == (False, [])


def test_a_cut_clone_that_the_upstream_withholds_is_not_tried_again(front):
    fields = {"ref_audio": recording(), "ref_text": "Testing.", "output_format": "flac"}
    job = front.finish(submit(front, "clone", prompt="On and on.", max_new_tokens=5, **fields), "failed")
    assert (job["attempts"], "a larger max_new_tokens" in job["error"]["message"]) == (1, True)
