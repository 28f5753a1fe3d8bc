"""What a page of another site may do: watch a job by its link, and call the API if it is listed."""

import json

import httpx
import pytest
from pydantic import ValidationError

from harness.cluster import QUICK
from harness.waiting import until
from inkmill.infra.settings.api import ApiSection

SHOP = {"Origin": "https://shop.example"}
OTHER = {"Origin": "https://other.example"}
ALLOWED = "access-control-allow-origin"


def test_the_events_link_shows_one_job_with_no_key_and_does_not_renew_itself(service):
    job = service.submit()
    other = service.finish(service.submit())
    answer = httpx.get(job["events_url"], headers=OTHER)
    done = json.loads(answer.text.rpartition("event: done\ndata: ")[2])
    assert (answer.headers[ALLOWED], done["status"], "events_url" in done) == ("*", "succeeded", False)
    assert service.get(job)["events_url"] == job["events_url"]
    assert httpx.get(job["events_url"].replace(job["id"], other["id"])).status_code == 403
    assert httpx.get(job["events_url"].replace("/events", "")).status_code == 401


def test_the_events_link_shows_nothing_of_the_request_nor_of_a_later_job_with_the_same_id(service):
    again = {"Idempotency-Key": "one page"}
    fields = {"prompt": "secret", "metadata": {"a": "secret"}, "group": "secret", "destination": "secret.png"}
    job = service.submit(**fields, headers=again)
    events = httpx.get(job["events_url"]).text
    done = json.loads(events.rpartition("event: done\ndata: ")[2])
    assert (set(done), "secret" in events) == ({"id", "status", "error", "warnings", "output"}, False)
    assert httpx.get(done["output"][0]["url"]).content == service.download(job)
    service.http.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    assert service.finish(service.submit(headers=again))["id"] == job["id"]
    assert httpx.get(job["events_url"]).status_code == 404


def test_the_events_link_shows_nothing_that_a_model_wrote_about_the_prompt(puppet):
    job = puppet.http.post("/v1/jobs", json={"input": {"prompt": "secret"}}).json()
    puppet.claim().succeed(b"sound", reasoning="They ask for a secret.", revised_prompt="A secret.")
    events = httpx.get(job["events_url"]).text
    assert ("event: done" in events, "secret" in events) == (True, False)


def test_only_listed_sites_may_call_and_links_expire(cluster):
    cluster.start_api(cors_origins="https://Shop.example:443/", api_key=None, url_seconds=1)
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert cluster.http.options("/v1/jobs", headers=SHOP | asking).headers[ALLOWED] == SHOP["Origin"]
    assert ALLOWED not in cluster.http.options("/v1/jobs", headers=OTHER | asking).headers
    assert cluster.post(headers=OTHER).status_code == 403
    assert cluster.post(headers=SHOP, n=0).headers[ALLOWED] == SHOP["Origin"]
    job = cluster.submit(headers=SHOP)
    cluster.http.post(f"/v1/jobs/{job['id']}/cancel")
    until(lambda: httpx.get(job["events_url"]).status_code == 403)


def test_no_site_is_listed_by_default_and_a_path_is_no_origin(service):
    assert ALLOWED not in service.http.get("/v1/models", headers=SHOP).headers
    with pytest.raises(ValidationError, match="with no path"):
        ApiSection(cors_origins="https://shop.example/cart")


def test_a_trailing_slash_makes_no_difference_and_nothing_is_redirected(service):
    assert service.http.post("/v1/jobs/check/", json={"input": QUICK}).status_code == 200
    assert service.http.get("/v1/models/").json() == service.http.get("/v1/models").json()
    for path in ("/v1/files", "/console", "/v1/images"):
        assert "message" in service.http.get(path).json()["error"]
