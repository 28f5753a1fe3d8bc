"""A real worker's conduct: batching, priority, canceling and draining."""

from harness.waiting import until

LONG = {"prompt": "[slow]", "num_inference_steps": 200}


def cancel(cluster, *jobs):
    for job in jobs:
        cluster.http.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()


def until_idle(cluster):
    until(lambda: [worker["state"] for worker in cluster.fleet()["workers"]] == ["idle"], 10)


def test_a_job_joins_a_running_one_and_its_failure_harms_no_batch_mate(service):
    alone = service.finish(service.submit(seed=3))
    running = service.until_step(service.submit(**LONG))
    failing, joined = service.submit(prompt="[refuse]"), service.submit(seed=3)
    service.finish(failing, "failed")
    joined = service.finish(joined)
    assert service.get(running)["status"] == "running"
    cancel(service, running)
    assert joined["run"]["largest_batch"] > 1
    assert joined["output"][0]["sha256"] == alone["output"][0]["sha256"]


def test_a_full_worker_holds_one_more_job_and_a_high_one_takes_over(cluster):
    cluster.start_api()
    cluster.start_worker(test_token_budget=1)
    jobs = [cluster.submit(**LONG) for _ in range(4)]
    until(lambda: cluster.get(jobs[1])["status"] == "running")
    cluster.finish(cluster.submit(priority="high"))
    assert [cluster.get(job)["status"] for job in jobs] == ["running", "running", "queued", "queued"]
    cluster.until_step(jobs[0], cluster.get(jobs[0])["progress"]["step"] + 2)
    assert (cluster.get(jobs[0])["attempts"], cluster.get(jobs[1])["progress"]["step"]) == (1, 0)


def test_canceling_or_a_deadline_frees_the_device_and_stores_nothing(service):
    canceled, late = service.submit(**LONG), service.submit(deadline_seconds=1, **LONG)
    cancel(service, service.until_step(canceled))
    assert service.finish(late, "failed")["error"]["code"] == "deadline_exceeded"
    until_idle(service)
    assert service.stored(canceled["id"]) == service.stored(late["id"]) == []


def test_a_canceled_job_takes_no_step_after_the_one_under_way(service, tmp_path):
    tally = tmp_path / "steps"
    job = service.submit(prompt=f"[count]{tally}", num_inference_steps=200)
    until(tally.exists)
    cancel(service, job)
    later = service.submit()  # the worker hears of this after it has heard of that
    until(lambda: service.get(later)["status"] == "running")
    (tmp_path / "steps.go").touch()
    service.finish(later)
    until_idle(service)
    assert len(tally.read_bytes()) == 1


def test_a_drain_finishes_what_fits_and_takes_nothing_new(cluster):
    cluster.start_api()
    worker = cluster.start_worker(grace_seconds=60, lease_seconds=4)
    fits = cluster.until_step(cluster.submit(prompt="[slow]", num_inference_steps=12))
    worker.terminate()
    until(lambda: worker.events("Draining"))
    later = cluster.submit()
    assert worker.wait() == 0
    assert [cluster.get(job)["status"] for job in (fits, later)] == ["succeeded", "queued"]


def test_a_drain_gives_the_rest_back_uncharged_and_keeps_finished_images(cluster):
    cluster.start_api()
    worker = cluster.start_worker(grace_seconds=0.6, test_token_budget=1)
    job = cluster.submit(prompt="[slow]", n=3, num_inference_steps=6)
    kept = until(lambda: [key for key in cluster.stored() if key.endswith(".png")])
    behind = cluster.submit(priority="low")
    worker.terminate()
    assert worker.wait() == 0
    job = cluster.get(job)
    assert (job["status"], job["attempts"], job["queue_position"]) == ("queued", 0, 0)

    cluster.start_worker()
    job = cluster.finish(job)
    assert (job["attempts"], len(job["output"]), job["output"][0]["key"]) == (1, 3, kept[0])
    cluster.finish(behind)


def test_the_attempt_of_a_stopped_worker_is_the_operators_cost(cluster):
    cluster.start_api()
    worker = cluster.start_worker(grace_seconds=0)
    job = cluster.until_step(cluster.submit(prompt="[slow]", num_inference_steps=200), 2)
    worker.terminate()
    worker.wait()
    [lost] = [
        line for line in cluster.http.get("/metrics").text.splitlines() if line.startswith("inkmill_lost")
    ]
    assert float(lost.split()[-1]) > 0
    assert (cluster.get(job)["gpu_seconds"], cluster.http.get("/v1/usage").json()["data"]) == (0, [])
