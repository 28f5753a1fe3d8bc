import base64
import json
from contextlib import contextmanager

from tests.pipeline.pictures.forms import decoded

SLOW = {"prompt": "[slow] a red circle", "num_inference_steps": 12, "seed": 5}


@contextmanager
def watching(service, job, **query):
    def events(lines):
        for line in lines:
            if line.startswith("event: "):
                yield line.removeprefix("event: "), json.loads(next(lines).removeprefix("data: "))

    with service.http.stream("GET", f"/v1/jobs/{job['id']}/events", params=query) as answer:
        assert answer.headers["content-type"].startswith("text/event-stream")
        yield events(answer.iter_lines())


def test_a_watcher_sees_steps_and_previews_and_gets_the_same_picture_as_nobody_watching(service):
    with watching(service, service.submit(**SLOW)) as stream:
        *events, (last, job) = stream
    steps = [data["progress"]["step"] for name, data in events if name == "progress"]
    previews = [data for name, data in events if name == "preview"]
    assert (last, job["status"]) == ("done", "succeeded")
    assert steps == sorted(steps)
    assert len(set(steps)) > 2
    pixels = decoded(base64.b64decode(previews[0]["url"].partition(",")[2]))
    assert pixels.shape[:2] == (previews[0]["height"], previews[0]["width"])
    assert service.finish(service.submit(**SLOW))["output"][0]["sha256"] == job["output"][0]["sha256"]


def test_a_stream_can_be_left_and_rejoined_at_any_time(service):
    job = service.submit(**SLOW)
    with watching(service, job, previews=False) as stream:
        left_at = next(data["step"] for _, data in stream if data["step"] > 0)
    with watching(service, job, previews=False) as stream:
        events = list(stream)
    assert events[0][1]["step"] >= left_at
    assert {name for name, _ in events} == {"progress", "done"}
    with watching(service, job) as stream:
        assert [(name, data["status"]) for name, data in stream][-1] == ("done", "succeeded")


def test_a_queued_job_reports_its_place_as_it_moves_up(cluster):
    cluster.start_api()
    first, second = cluster.submit(), cluster.submit(prompt="line\u2028break")
    with watching(cluster, second) as stream:
        assert next(stream)[1]["queue_position"] == 1
        cluster.http.post(f"/v1/jobs/{first['id']}/cancel")
        assert next(stream)[1]["queue_position"] == 0
        cluster.http.post(f"/v1/jobs/{second['id']}/cancel")
        name, job = list(stream)[-1]
    assert (name, job["status"], job["input"]["prompt"]) == ("done", "canceled", "line\u2028break")


def test_a_job_that_is_erased_ends_its_stream_with_an_error(service):
    job = service.submit(**SLOW | {"num_inference_steps": 200})
    with watching(service, job) as stream:
        service.http.delete(f"/v1/jobs/{job['id']}")
        name, data = list(stream)[-1]
    # The watcher may read the job between its cancelling and its erasure.
    assert (name, data["status"]) in {("error", 404), ("done", "canceled")}


def test_only_its_owner_may_watch_a_job(service):
    path = f"/v1/jobs/{service.finish(service.submit())['id']}/events"
    with service.client(service.create_key()) as other, service.client(None) as stranger:
        assert (other.get(path).status_code, stranger.get(path).status_code) == (404, 401)
