"""Real workers that are killed, paused, hung or cut off."""

import httpx
import pytest

from harness.ports import free_port
from harness.waiting import until

SLOW = {"prompt": "[slow]", "num_inference_steps": 10, "seed": 1}


@pytest.fixture
def fleet(cluster):
    cluster.settings["lease_seconds"] = 2
    cluster.start_api()
    return cluster


def test_a_killed_workers_job_is_finished_by_another_with_the_same_bytes(fleet, service):
    calm, worker = service.submit(**SLOW), fleet.start_worker()
    job = fleet.until_step(fleet.submit(**SLOW))
    worker.kill()
    fleet.start_worker()
    assert fleet.finish(job)["attempts"] == 2
    assert fleet.download(job) == service.download(service.finish(calm))


def test_a_worker_paused_past_its_lease_overwrites_nothing_and_works_on(fleet):
    sleeper = fleet.start_worker()
    job = fleet.until_step(fleet.submit(**SLOW))
    sleeper.pause()
    successor = fleet.start_worker()
    job = fleet.finish(job)
    successor.kill()
    sleeper.resume()
    fleet.finish(fleet.submit())
    until(lambda: sleeper.events("Job dropped: it had ended, or gone to another worker"))
    assert fleet.get(job)["finished_at"] == job["finished_at"]
    assert fleet.stored(job["id"]) == [job["output"][0]["key"]]


def test_a_job_that_kills_workers_fails_after_three_attempts_and_its_batch_mates_succeed(fleet):
    innocent = [fleet.submit(**SLOW | {"num_inference_steps": 6}) for _ in range(2)]
    poison = fleet.submit(prompt="[crash]")
    for _ in range(3):
        assert fleet.run("worker").wait(60) == -9
    fleet.run("worker")
    poison = fleet.finish(poison, "failed")
    assert (poison["error"]["code"], poison["attempts"]) == ("worker_crashed", 3)
    assert all(fleet.finish(job)["attempts"] <= 2 for job in innocent)


@pytest.mark.parametrize("prompt", ["[hang]", "[fault]", "[late hang]", "[late fault]"])
def test_a_worker_whose_device_hangs_or_fails_hands_back_its_job_and_exits(cluster, prompt):
    cluster.settings["lease_seconds"] = 600  # so that only the worker itself can have handed it back
    cluster.start_api()
    worker, job = cluster.start_worker(hang_seconds=1), cluster.submit(prompt=prompt)
    assert worker.wait() == 1
    assert (cluster.get(job)["status"], cluster.get(job)["attempts"]) == ("queued", 1)


def test_a_redis_outage_longer_than_the_lease_costs_no_attempt(fleet):
    worker = fleet.start_worker()
    job = fleet.until_step(fleet.submit(**SLOW | {"num_inference_steps": 25}))
    fleet.redis.kill()
    until(lambda: worker.events("Waiting out an outage"))  # it has made the image, over a lease later
    fleet.redis.start()
    assert fleet.finish(job)["attempts"] == 1


def block_outputs(cluster):
    obstacle = cluster.settings["store"] / "outputs"
    obstacle.touch()
    return obstacle


def test_a_finished_image_waits_out_a_store_outage_while_the_device_works_on(fleet):
    worker, obstacle = fleet.start_worker(), block_outputs(fleet)
    jobs = [fleet.submit(), fleet.submit()]
    for job in jobs:
        assert fleet.until_step(job, 2)["status"] == "running"
    assert fleet.get(jobs[0], wait=2.5)["status"] == "running"
    obstacle.unlink()
    assert [fleet.finish(job)["attempts"] for job in jobs] == [1, 1]
    assert len(worker.events("Job claimed")) == 2


def test_a_store_that_never_returns_or_has_lost_an_input_fails_the_job(fleet, service):
    reference = fleet.receiver.serve("/picture", service.download(service.finish(service.submit())))
    edit = fleet.submit(images=[reference])
    (fleet.settings["store"] / fleet.stored(edit["id"])[0]).unlink()
    block_outputs(fleet)
    fleet.start_worker(store_patience_seconds=0.2)
    assert fleet.finish(edit, "failed")["error"]["code"] == "input_missing"
    assert fleet.finish(fleet.submit(), "failed")["error"]["code"] == "store_unavailable"


def test_a_worker_with_another_store_refuses_to_start(fleet):
    worker = fleet.run("worker", store=fleet.folder / "elsewhere")
    assert (worker.wait(), "same --store" in worker.log) == (2, True)


def test_probes_tell_starting_from_ready(cluster):
    port = free_port()
    worker = cluster.run("worker", health_port=port)
    until(lambda: worker.events("Waiting for an API to start on this Redis"), 60)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:
        assert (http.get("/healthz").json(), http.get("/readyz").status_code) == ({"state": "loading"}, 503)
        cluster.start_api()
        until(lambda: http.get("/readyz").status_code == 200)


def test_a_worker_does_not_wait_for_an_api_that_started_while_it_loaded(cluster):
    worker = cluster.run("worker")
    until(lambda: worker.events("Loading"), 60)
    worker.pause()
    waits = worker.events("Waiting for an API to start on this Redis")
    cluster.start_api()
    worker.resume()
    until(lambda: worker.events("Ready"), 60)
    assert worker.events("Waiting for an API to start on this Redis") == waits


def test_a_worker_that_cannot_renew_its_leases_exits_and_claims_no_more(cluster):
    cluster.start_api()
    worker = cluster.start_worker(test_token_budget=1)
    jobs = [cluster.submit(prompt="[slow]", num_inference_steps=200) for _ in range(3)]
    cluster.until_step(jobs[0])
    cluster.redis.client.hset(f"inkmill:2:job:{jobs[0]['id']}", "watched_until", "no number")
    assert (worker.wait(), len(worker.events("The leases cannot be renewed, so this worker exits"))) == (1, 1)
    assert cluster.get(jobs[2])["started_at"] is None
