"""AWS's regions and temporary credentials, and Google's deletes, on servers that stand in for them."""

import json
import time
from datetime import UTC, datetime

import httpx
import pytest

from harness.receiver import Answer, Receiver
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.infra.store import StoreAway, open_store
from inkmill.infra.store.checks import check_link, check_rights


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """A server that is both S3 and the source of a container's credentials."""
    server = Receiver()
    for name in (
        "ACCESS_KEY_ID",
        "SECRET_ACCESS_KEY",
        "SESSION_TOKEN",
        "PROFILE",
        "REGION",
        "DEFAULT_REGION",
    ):
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI", server.serve("/credentials", credentials("A", 9e4))
    )
    yield server
    server.close()


def credentials(name, seconds):
    expiry = datetime.fromtimestamp(time.time() + seconds, UTC).isoformat()
    return json.dumps(
        {"AccessKeyId": name, "SecretAccessKey": "s", "Token": "t", "Expiration": expiry}
    ).encode()


def opened():
    store = open_store(Settings(store="s3://bucket"))
    store.refresh()
    return store


def signed_with(store):
    """The access key and the region in a link."""
    scope = httpx.URL(store.link("a.png", "http://api.invalid")).params["X-Amz-Credential"].split("/")
    return scope[0], scope[2]


def refusal(status, code):
    return Answer(status, f"<Error><Code>{code}</Code></Error>".encode())


@pytest.mark.parametrize("configured", [None, "us-west-2"])
@pytest.mark.parametrize("status", [200, 301, 403])
def test_links_are_signed_for_the_region_that_the_bucket_is_in(aws, monkeypatch, configured, status):
    if configured:
        monkeypatch.setenv("AWS_DEFAULT_REGION", configured)
    aws.serve("/bucket", Answer(status, headers={"x-amz-bucket-region": "eu-north-1"}))
    assert signed_with(opened())[1] == "eu-north-1"


def test_aws_region_counts_where_the_server_names_none(aws, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    assert signed_with(opened())[1] == "ap-south-1"


def test_credentials_that_a_link_would_outlast_are_replaced_early_and_never_while_signing(aws):
    aws.serve(
        "/credentials", credentials("OLD", 1800), credentials("OLD", 1800), credentials("NEW", 6 * 3600)
    )
    store = opened()
    calls = len(aws.calls)
    assert (signed_with(store)[0], len(aws.calls)) == ("NEW", calls)


def test_where_no_credentials_last_long_enough_the_api_serves_the_link(aws, s3, cluster):
    keys = {"AccessKeyId": "test-access-key", "SecretAccessKey": "test-secret-key", "Token": ""}
    aws.serve("/credentials", json.dumps(json.loads(credentials("", 1800)) | keys).encode())
    cluster.use_s3(s3)
    cluster.start_api()
    cluster.start_worker()
    job = cluster.finish(cluster.submit())
    picture = cluster.download(job)
    cluster.api.kill()
    variables = {name: value for name, value in cluster.environment().items() if "ACCESS_KEY" not in name}
    cluster.environment = lambda: variables | {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{aws.url}/credentials"}
    cluster.start_api()
    link = httpx.URL(cluster.get(job)["output"][0]["url"])
    assert (link.port, int(link.params["expires"])) == (
        cluster.port,
        pytest.approx(time.time() + 3600, abs=60),
    )
    assert cluster.download(job) == picture


def test_a_404_for_a_missing_key_is_no_error_and_one_refusal_stops_no_other_delete(aws):
    aws.serve("/bucket/missing", refusal(404, "NoSuchKey"))
    aws.serve("/bucket/locked", refusal(403, "AccessDenied"))
    store = opened()
    store.delete(["missing"])
    with pytest.raises(StoreAway) as outage:
        store.delete(["locked", "free"])
    assert "AccessDenied" in outage.value.cause
    assert (aws.calls[-1].method, aws.calls[-1].path) == ("DELETE", "/bucket/free")


def test_a_bucket_that_forbids_listing_unfinished_uploads_is_warned_of_and_holds_up_nothing(aws, caplog):
    store = opened()
    aws.serve("/bucket", refusal(403, "AccessDenied"))
    store.abort_streams("loras/", bool)
    assert "AccessDenied" in caplog.records[-1].cause


def test_the_checks_of_a_store_notice_a_link_that_does_not_download(aws, s3, monkeypatch):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    place = f"s3://{s3.bucket}/checked"
    store = open_store(Settings(store=place))
    check_rights(store)
    check_link(store, "")
    with pytest.raises(Misconfigured, match="--store-public-url"):
        check_link(open_store(Settings(store=place, store_public_url=aws.url)), "")
    assert list(store.scan("")) == []
