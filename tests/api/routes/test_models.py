import re

from prometheus_client.parser import text_string_to_metric_families

from harness.waiting import until


def samples(service):
    families = text_string_to_metric_families(service.http.get("/metrics").text)
    return {(each.name, *sorted(each.labels.values())): each.value for f in families for each in f.samples}


def test_models_come_in_openais_shape_with_their_input_schema(service):
    listing = service.http.get("/v1/models").json()
    [model] = listing["data"]
    assert (listing["object"], model["object"], model["id"]) == ("list", "model", "sandbox")
    assert model["input_schema"]["properties"]["images"]["maxItems"] == 4
    assert model["card"]["pace"] > 0
    assert service.http.get("/v1/models/sandbox").json() == model


def test_openapi_describes_the_models_input_and_every_reference_resolves(service):
    response = service.http.get("/openapi.json")
    schemas = response.json()["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) <= set(schemas)
    declared = schemas["JobRequest"]["properties"]["input"]["$ref"].rpartition("/")[2]
    assert "num_inference_steps" in schemas[declared]["properties"]
    assert "HTTPValidationError" not in schemas


def test_metrics_count_jobs_and_requests(service):
    until(lambda: service.fleet()["models"]["sandbox"]["desired_workers"] == 0)
    before = samples(service)
    service.finish(service.submit())
    after = samples(service)
    for name in (
        ("inkmill_jobs_ended_total", "sandbox", "succeeded"),
        ("inkmill_job_duration_seconds_bucket", "64.0", "sandbox"),
        ("inkmill_job_wait_seconds_count", "sandbox"),
        ("inkmill_http_requests_total", "/v1/jobs", "202", "POST"),
    ):
        assert after[name] - before.get(name, 0) == 1, name


def test_the_fleet_asks_for_workers_from_zero_and_back(cluster):
    cluster.start_api(target_wait_seconds=1e-6)
    assert cluster.fleet()["models"]["sandbox"]["desired_workers"] == 0
    jobs = [cluster.submit() for _ in range(3)]
    assert [(job["queue_position"], job["waiting_for_worker"]) for job in jobs] == [
        (n, True) for n in range(3)
    ]
    assert (cluster.fleet()["workers"], cluster.fleet()["models"]["sandbox"]["desired_workers"]) == ([], 3)

    worker = cluster.start_worker()
    for job in jobs:
        cluster.finish(job)
    until(
        lambda: (
            [(each["state"], each["pid"]) for each in cluster.fleet()["workers"]] == [("idle", worker.pid)]
        )
    )
    assert cluster.fleet()["models"]["sandbox"]["desired_workers"] == 0
    worker.terminate()
    assert (worker.wait(), cluster.fleet()["workers"]) == (0, [])


def test_a_monitor_may_ask_for_health_with_head(service):
    assert [service.http.head(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
