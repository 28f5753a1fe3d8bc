import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from harness.sounds import unsized, wav
from inkmill.api.openai.speech import Heard
from inkmill.infra.errors import ServiceError

WHOLE = wav(1)
LIVE = unsized(WHOLE)
SAY = {"model": "tts-1", "voice": "high", "input": "Hello."}


@pytest.fixture
def speech(puppet):
    with openai.OpenAI(base_url=f"{puppet.url}/v1", api_key=puppet.key, max_retries=0) as client:
        yield client.audio.speech


@contextmanager
def listening(puppet, speech):
    """A claim that has played 1,000 bytes, and the rest of a stream that has delivered them."""
    opening = speech.with_streaming_response.create(**SAY)
    with ThreadPoolExecutor() as pool:
        opened = pool.submit(opening.__enter__)
        claim = puppet.claim()
        claim.play(LIVE[:1000])
        response = opened.result()
    try:
        stream = response.iter_bytes(1000)
        assert next(stream) == LIVE[:1000]
        assert (response.headers["content-type"], response.headers["x-job-id"]) == ("audio/wav", claim.job.id)
        yield claim, stream
    finally:
        response.close()


def chunk_lists(puppet):
    return puppet.redis.client.keys("inkmill:2:audio:*")


def test_audio_arrives_before_the_job_ends_and_the_whole_file_is_kept(puppet, speech):
    with listening(puppet, speech) as (claim, stream):
        claim.play(LIVE[1000:2000])
        assert next(stream) == LIVE[1000:2000]
        assert len(chunk_lists(puppet)) == 1
        claim.succeed(WHOLE)
        assert b"".join(stream) == WHOLE[2000:]
    job = puppet.get(claim.job.id)
    assert (job["input"]["prompt"], job["input"]["voice"]) == ("Hello.", "high")
    assert (job["output"][0]["width"], job["output"][0]["height"]) == (None, None)
    assert puppet.download(job) == WHOLE
    assert chunk_lists(puppet) == []


def test_a_retry_that_sounds_the_same_goes_on_from_where_the_listener_was(puppet, speech):
    with listening(puppet, speech) as (first, stream):
        first.crash()
        assert chunk_lists(puppet) == []
        second = puppet.claim()
        first.play(b"from a worker that has lost the job")
        second.play(LIVE[:600])
        second.play(LIVE[600:2000])
        assert next(stream) == LIVE[1000:2000]
        second.succeed(WHOLE)
        assert b"".join(stream) == WHOLE[2000:]


def test_a_retry_that_sounds_different_cuts_the_stream_and_replays_nothing(puppet, speech):
    with listening(puppet, speech) as (first, stream):
        first.crash()
        puppet.claim().play(unsized(wav(2))[:5000])
        with pytest.raises(Exception, match="incomplete chunked read"):
            next(stream)
    puppet.finish(first.job.id, "canceled")
    assert chunk_lists(puppet) == []


def test_an_sdk_that_retries_waits_for_the_whole_file_and_so_learns_the_cause(puppet, speech):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(speech.create, **SAY, extra_headers={"x-stainless-retry-count": "1"})
        claim = puppet.claim()
        assert not claim.job.order.listened
        claim.play(LIVE[:1000])
        claim.fail("It ran away.")
        with pytest.raises(openai.BadRequestError, match="ran away"):
            answer.result()


def test_a_listener_who_hangs_up_cancels_the_job(puppet, speech):
    with listening(puppet, speech) as (claim, _):
        pass
    puppet.finish(claim.job.id, "canceled")


def test_redis_holds_a_bounded_part_and_the_listener_still_gets_it_all(puppet, speech, monkeypatch):
    monkeypatch.setattr("inkmill.worker.live._MOST_AUDIO_BYTES", 3000)
    with listening(puppet, speech) as (claim, stream):
        for start in range(1000, len(LIVE), 1000):
            claim.play(LIVE[start : start + 1000])
        assert puppet.redis.client.llen(*chunk_lists(puppet)) == 3
        claim.succeed(WHOLE)
        assert b"".join(stream) == WHOLE[1000:]


def test_events_carry_the_audio_and_stream_false_gives_the_finished_file(puppet, speech):
    def spoken(**fields):
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(speech.create, **SAY | {"voice": {"id": "high"}}, **fields)
            claim = puppet.claim()
            claim.play(LIVE[:1000])
            claim.succeed(WHOLE)
            return answer.result().content

    assert spoken(extra_body={"stream": False}) == WHOLE
    lines = spoken(stream_format="sse", speed=1).splitlines()
    *deltas, done = (json.loads(line[6:]) for line in lines if line.startswith(b"data: "))
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) in (
        WHOLE,
        LIVE[:1000] + WHOLE[1000:],
    )
    assert (done["type"], "speed" in done["warnings"][0]) == ("speech.audio.done", True)


def test_a_failure_before_any_audio_has_its_status(puppet, speech):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(speech.create, **SAY)
        puppet.claim().fail("That voice is hoarse.")
        with pytest.raises(openai.BadRequestError, match="hoarse"):
            answer.result()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": "aac"}, "response_format"),
        ({"input": None}, "input"),
        ({"voice": "alloy"}, "voice"),
        ({"speed": 2}, "speed"),
        ({"extra_body": {"speaker": "low"}}, "speaker"),
        ({"stream_format": "morse"}, "stream_format"),
        ({"extra_body": {"output": "text"}}, "output"),
    ],
)
def test_a_refusal_names_the_field_as_the_caller_spelt_it(speech, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        speech.create(**SAY | fields)
    assert (refusal.value.param, refusal.value.body["message"].split()[0]) == (param, param)


def test_a_route_refuses_a_model_that_makes_something_else(puppet, sdk):
    with pytest.raises(openai.BadRequestError, match="makes no audio"):
        sdk.audio.speech.create(**SAY)
    assert puppet.http.post("/v1/images/generations", json={"prompt": ""}).json()["error"]["param"] == "model"


@pytest.mark.parametrize("seed", range(20))
def test_however_attempts_are_cut_up_a_listener_hears_each_byte_once(seed):
    chance, heard, got = random.Random(seed), Heard(), b""

    def hear_whole(file):
        heard.rewind()
        news = heard.news(file[:50]) + heard.news(file[50:])
        heard.finish()
        return news

    for _ in range(3):
        heard.rewind()
        start = 0
        for size in chance.choices([0, 1, 7, 43, 500], k=chance.randrange(8)):
            got += heard.news(LIVE[start : start + size])
            start += size
    got += hear_whole(WHOLE)
    assert (len(got), got[44:]) == (len(WHOLE), WHOLE[44:])
    for other in (wav(2), WHOLE[:-2]):
        with pytest.raises(ServiceError):
            hear_whole(other)


def test_live_audio_is_not_written_to_the_disk_of_redis(puppet, speech):
    def logged_bytes():
        return puppet.redis.client.info("persistence")["aof_current_size"]

    with listening(puppet, speech) as (claim, _):
        before = logged_bytes()
        claim.play(bytes(300_000))
        assert puppet.redis.client.llen(*chunk_lists(puppet)) == 2
        assert logged_bytes() - before < 100_000
