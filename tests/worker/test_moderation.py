import base64
import json
import threading

import pytest

from harness.cluster import Cluster
from harness.receiver import Answer
from harness.waiting import until


def verdict(flagged, **more):
    result = {"flagged": flagged, "categories": {"violence": flagged, "hate": False}}
    return Answer(body=json.dumps({"results": [result]}).encode(), **more)


@pytest.fixture(scope="module")
def _moderated(tmp_path_factory):
    """Only its API is told of the moderation service."""
    with Cluster(tmp_path_factory.mktemp("moderated")) as cluster:
        cluster.start_api(moderation_url=f"{cluster.receiver.url}/check", moderation_api_key="secret")
        cluster.start_worker(moderation_patience_seconds=1)
        yield cluster


@pytest.fixture
def moderated(_moderated):
    _moderated.receiver.calls.clear()
    return _moderated


def test_the_words_each_reference_and_each_output_are_asked_about(moderated):
    moderated.receiver.serve("/check", verdict(False))
    first = moderated.finish(moderated.submit())
    moderated.receiver.calls.clear()
    job = moderated.finish(moderated.submit(prompt="a kite", images=[f"job:{first['id']}"], n=2))
    words, *pictures = [call.json()["input"] for call in moderated.receiver.calls]
    sent = [base64.b64decode(picture[0]["image_url"]["url"].partition(",")[2]) for picture in pictures]
    assert "a kite" in words
    assert sent == [moderated.download(first), moderated.download(job, 0), moderated.download(job, 1)]
    assert moderated.receiver.calls[0].headers["authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("answers", "code"),
    [
        ([verdict(True)], "content_blocked"),
        ([verdict(False), verdict(True)], "content_blocked"),
        ([verdict(False), Answer(413)], "moderation_unavailable"),
    ],
)
def test_nothing_is_shown_or_stored_that_has_not_passed(moderated, answers, code):
    moderated.receiver.serve("/check", *answers)
    job = moderated.submit(prompt="[slow]", num_inference_steps=5, destination="blocked.png")
    events = moderated.http.get(f"/v1/jobs/{job['id']}/events").text
    job = moderated.finish(job, "failed")
    assert (job["error"]["code"], job["output"], "event: preview" in events) == (code, [], False)
    assert moderated.stored(job["id"]) == moderated.stored("blocked") == []
    assert (job["gpu_seconds"] > 0) == (len(answers) > 1)


def test_a_job_waits_while_the_service_is_down_and_can_be_canceled_meanwhile(moderated):
    silence = verdict(False, after=threading.Event())
    moderated.receiver.serve("/check", silence, b'{"results": []}', Answer(503))
    canceled = moderated.submit()
    until(lambda: len(moderated.receiver.calls) > 3)
    moderated.cancel(canceled)
    job = moderated.submit()
    moderated.receiver.serve("/check", Answer(503), verdict(False), Answer(503), verdict(False))
    assert moderated.finish(job)["attempts"] == 1
    assert moderated.stored(canceled["id"]) == []


def test_an_api_without_the_setting_gets_no_job_past_moderation_until_it_is_ended(moderated):
    moderated.receiver.serve("/check", verdict(True))
    moderated.api.kill()
    moderated.start_api()
    assert moderated.finish(moderated.submit(), "failed")["error"]["code"] == "content_blocked"
    moderated.api.kill()
    moderated.start_api(no_moderation=True)
    moderated.finish(moderated.submit())
    moderated.api.kill()
    moderated.start_api(moderation_url=f"{moderated.receiver.url}/check", moderation_api_key="secret")
