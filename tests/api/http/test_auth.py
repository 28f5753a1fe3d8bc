import pytest


@pytest.mark.parametrize(
    "header", [None, "Bearer wrong", "Bearer ink_" + "0" * 10 + "_" + "0" * 48, b"B \xff"]
)
def test_a_stranger_gets_401_everywhere_but_the_health_routes(service, header):
    headers = {"Authorization": header} if header else {}
    with service.client(None) as http:
        for path in ("/v1/jobs", "/v1/jobs/x", "/v1/models", "/v1/fleet", "/v1/webhooks/secret", "/metrics"):
            assert http.get(path, headers=headers).status_code == 401
        assert service.post(http, headers).json()["error"]["code"] == "invalid_api_key"
        assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]


def test_a_real_id_with_a_wrong_secret_is_refused(service):
    with service.client(service.create_key()[:-48] + "0" * 48) as http:
        assert http.get("/v1/jobs").status_code == 401


def test_a_key_reaches_only_its_own_jobs_and_the_operator_all(service):
    key = service.create_key()
    with service.client(key) as owner, service.client(service.create_key()) as other:
        job = service.finish(service.submit(http=owner))
        path, listing = f"/v1/jobs/{job['id']}", f"/v1/jobs?owner={key.split('_')[1]}"
        for method, route in (("GET", path), ("POST", f"{path}/cancel"), ("DELETE", path)):
            assert other.request(method, route).status_code == 404
        assert "no such job" in service.post(other, images=[f"job:{job['id']}"]).text
        assert (other.get("/v1/jobs").json()["data"], other.get(listing).status_code) == ([], 403)
        assert other.get("/v1/fleet").json()["workers"][0]["host"] is None
        assert owner.get(path).status_code == 200
    assert service.http.get(listing).json()["data"][0]["id"] == job["id"]


def test_a_key_has_a_highest_priority(service):
    with service.client(service.create_key(max_priority="low")) as http:
        refused = service.post(http, priority="normal")
        assert (refused.status_code, refused.json()["error"]["param"]) == (403, "priority")
        assert service.submit(http=http)["priority"] == "low"


def test_a_key_over_its_rate_is_told_how_long_to_wait_and_may_still_repeat(service):
    once = {"Idempotency-Key": "once"}
    with service.client(service.create_key(per_minute=1)) as http:
        first, refused = service.submit(http=http, headers=once), service.post(http)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limited")
        assert 40 < int(refused.headers["retry-after"]) <= 60
        assert service.submit(http=http, headers=once)["id"] == first["id"]


def test_an_open_server_serves_this_machine_alone_and_closes_once_a_key_exists(cluster):
    cluster.start_api(api_key=None)
    with cluster.client(None) as http:
        welcome = [{}, {"Origin": cluster.url}, {"Host": "localhost"}, {"Authorization": "Bearer anything"}]
        assert [cluster.post(http, headers).status_code for headers in welcome] == [202] * 4
        rebound = {"Host": "evil.test", "Origin": "http://evil.test"}
        for headers in ({"Origin": "https://evil.test"}, {"Origin": "null"}, {"Host": "["}, rebound):
            assert cluster.post(http, headers).status_code == 403
            assert http.get("/v1/jobs", headers=headers).status_code == 403
        cluster.create_key()
        assert cluster.post(http).status_code == 401


def test_a_public_address_needs_a_key(cluster):
    api = cluster.run("api", host="0.0.0.0", api_key=None)
    assert api.wait() == 2
    assert "--no-auth" in api.log


def test_the_metrics_are_for_operators(service, customer):
    assert (customer.get("/metrics").status_code, service.http.get("/metrics").status_code) == (403, 200)
