import io
import threading
import time

import pytest
from PIL import Image

from harness.cluster import Cluster
from harness.omni import Omni, Twist, refusal
from harness.waiting import until

FORWARDED = {"family": "openai-image", "lease_seconds": 1}


@pytest.fixture
def omni():
    server = Omni("maker/any").start()
    yield server
    server.stop()


@pytest.fixture
def front(cluster, omni):
    cluster.settings |= FORWARDED | {"model": "maker/any", "upstream": omni.url}
    cluster.start_api()
    return cluster


def states(cluster):
    return [worker["state"] for worker in cluster.fleet()["workers"]]


def probed(omni, times=3):
    before = omni.probes
    until(lambda: omni.probes >= before + times)


def test_nothing_is_claimed_while_the_upstream_is_loading_or_dead(front, omni):
    omni.stop()
    worker, job = front.run("worker"), front.submit()
    until(lambda: worker.events("Waiting for the upstream"))
    assert (front.get(job)["attempts"], states(front)) == (0, ["loading"])
    assert front.fleet()["models"]["maker/any"]["desired_workers"] == 1
    omni.start()
    assert front.finish(job)["attempts"] == 1

    omni.healthy = False
    until(lambda: states(front) == ["loading"])
    job = front.submit()
    probed(omni, 2)
    assert front.get(job)["started_at"] is None
    omni.healthy = True
    assert front.finish(job)["attempts"] == 1


def test_a_refusal_fails_a_job_and_a_fault_spends_an_attempt(front, omni):
    front.start_worker()
    refused = front.submit(prompt=omni.twist("refused", Twist(reply=refusal(400, "Too many kites."))))
    refused = front.finish(refused, "failed")
    assert (refused["attempts"], refused["error"]["type"]) == (1, "invalid_request_error")
    assert "Too many kites." in refused["error"]["message"]

    sick = Twist(reply=refusal(500, "Out of memory."))
    job = front.submit(prompt=omni.twist("second time", Twist(), sick), n=2, seed=1)
    assert front.finish(job)["attempts"] == 2
    assert [call.fields["seed"] for call in omni.heard("second time")] == [1, 2, 2]

    job = front.finish(front.submit(prompt=omni.twist("hopeless", sick, Twist(cut=True), sick)), "failed")
    assert (job["attempts"], job["error"]["code"]) == (3, "upstream_error")
    assert "Out of memory." in job["error"]["message"]


def test_several_jobs_are_there_at_once_keep_their_leases_and_share_the_time(front, omni):
    front.start_worker(upstream_jobs=3)
    go_on, began = threading.Event(), time.monotonic()
    jobs = [front.submit(prompt=omni.twist(f"job {index}", Twist(hold=go_on))) for index in range(4)]
    until(lambda: len(omni.calls) == 3)
    probed(omni, 6)  # which takes longer than a lease
    assert [front.get(job)["status"] for job in jobs] == ["running"] * 3 + ["queued"]
    go_on.set()

    jobs = [front.finish(job) for job in jobs]
    assert {job["attempts"] for job in jobs} == {1}
    assert jobs[0]["run"]["largest_batch"] == 3
    assert 1 < sum(job["run"]["gpu_seconds"] for job in jobs) < time.monotonic() - began


def test_a_draining_worker_finishes_what_it_can_and_gives_the_rest_back_uncharged(front, omni):
    worker, go_on = front.start_worker(grace_seconds=1.5), threading.Event()
    quick = front.submit(prompt=omni.twist("quick", Twist(hold=go_on)))
    slow = front.submit(prompt=omni.twist("slow", Twist(hold=threading.Event())))
    until(lambda: len(omni.calls) == 2)
    worker.terminate()
    until(lambda: worker.events("Draining"))
    go_on.set()

    assert worker.wait() == 0
    assert front.get(quick)["status"] == "succeeded"
    assert (front.get(slow)["status"], front.get(slow)["attempts"]) == ("queued", 0)


def test_a_paused_worker_cannot_overwrite_its_successor(front, omni):
    stale, go_on = front.start_worker(), threading.Event()
    job = front.submit(prompt=omni.twist("fenced", Twist(hold=go_on)))
    until(lambda: omni.calls)
    stale.pause()
    go_on.set()
    front.start_worker()
    [output] = front.finish(job)["output"]
    stale.resume()

    until(lambda: stale.events("Job dropped: it had ended, or gone to another worker"))
    assert [each["key"] for each in front.get(job)["output"]] == front.stored("outputs/") == [output["key"]]


def test_a_worker_brings_its_model_to_an_api_that_was_not_told_of_it(cluster, omni):
    cluster.settings["lease_seconds"] = 1
    cluster.start_api()
    assert "OpenAIImageInput" not in cluster.http.get("/openapi.json").text
    cluster.start_worker(**FORWARDED, model="maker/any", model_name="any", upstream=omni.url)
    until(lambda: "any" in cluster.fleet()["models"])

    cluster.finish(cluster.submit(model="any"))
    assert cluster.submit()["model"] == "sandbox"
    assert "OpenAIImageInput" in cluster.http.get("/openapi.json").text


def test_one_inkmill_in_front_of_another_gives_the_same_pixels_whichever_is_killed(cluster, tmp_path):
    def pixels(place, job):
        return Image.open(io.BytesIO(place.download(place.finish(job)))).tobytes()

    back = cluster
    back.settings["lease_seconds"] = 1
    back.start_api()
    engine = back.start_worker()
    settings = FORWARDED | {"upstream": f"{back.url}/v1", "upstream_api_key": back.key, "max_attempts": 5}
    with Cluster(tmp_path / "front", **settings) as front:
        front.start_api()
        forwarder = front.start_worker()

        star = {"prompt": "a red star on a transparent background", "seed": 1}
        source = front.submit(**star)
        assert pixels(front, source) == pixels(back, back.submit(**star))
        link = front.receiver.serve("/star", front.download(source))
        edit = {"prompt": "make it blue", "images": [link], "seed": 2, "negative_prompt": "red"}
        edit["true_cfg_scale"] = 2
        assert pixels(front, front.submit(**edit)) == pixels(back, back.submit(**edit))

        victims = [(back.api, back.start_api), (forwarder, front.start_worker), (engine, back.start_worker)]
        for turn, (victim, restart) in enumerate(victims):
            inputs = [
                {"prompt": "[slow] a blue square", "seed": 10 * turn + i, "num_inference_steps": 4}
                for i in (0, 1)
            ]
            jobs = [front.submit(**each) for each in inputs]
            until(lambda: back.fleet()["models"]["sandbox"]["running"])
            victim.kill()
            restart()
            made = [pixels(front, job) for job in jobs]
            assert made == [pixels(back, job) for job in [back.submit(**each) for each in inputs]]
            assert victim is engine or max(front.get(job)["attempts"] for job in jobs) > 1
