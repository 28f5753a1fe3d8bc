import http.client
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.cluster import QUICK


def refusal(response, status):
    assert response.status_code == status, response.text
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return response.json()["error"]


@pytest.mark.parametrize(
    ("body", "status", "param", "words"),
    [
        ({}, 400, "input", "required"),
        ([], 400, None, "object"),
        ({"input": QUICK, "webhok": "x"}, 400, "webhok", "Did you mean webhook?"),
        ({"input": QUICK | {"sede": 1}}, 400, "input.sede", "Did you mean seed?"),
        ({"input": QUICK, "model": "other"}, 400, "model", "sandbox"),
        ({"input": QUICK, "priority": "urgent"}, 400, "priority", "'high'"),
        ({"input": QUICK, "deadline_seconds": 0}, 400, "deadline_seconds", "greater than 0"),
        ({"input": QUICK, "deadline_seconds": True}, 400, "deadline_seconds", "number"),
        ({"input": QUICK, "webhook": "ftp://127.0.0.1/"}, 400, "webhook", "http"),
        ({"input": QUICK, "webhook": ""}, 400, "webhook", "http"),
        ({"input": QUICK, "webhook": "http://127.0.0.1:99999/"}, 400, "webhook", "valid"),
        ({"input": QUICK, "webhook": "http://127.0.0.1:0/"}, 400, "webhook", "valid"),
        ({"input": QUICK, "metadata": "text"}, 400, "metadata", "text"),
        ({"input": QUICK, "metadata": {"a": "x" * 17_000}}, 413, "metadata", "16,384"),
        ({"input": QUICK | {"images": ["AAAA"] * 5}}, 400, "input.images", "4"),
        ({"input": QUICK | {"n": 11}}, 400, "input.n", "10"),
        ({"input": QUICK | {"prompt": "x" * 16_001}}, 400, "input.prompt", "16000"),
    ],
)
def test_a_bad_request_is_refused_with_its_field_and_what_would_do(service, body, status, param, words):
    error = refusal(service.http.post("/v1/jobs", json=body), status)
    assert (error["param"], words in error["message"]) == (param, True), error


@pytest.mark.parametrize(
    ("content", "status"),
    [
        pytest.param(b"", 400, id="empty"),
        pytest.param(b'{"input": {"prompt": "a"},}', 400, id="trailing comma"),
        pytest.param(b'{"input": {"prompt": "\xff"}}', 400, id="not UTF-8"),
        pytest.param(b'{"input": {"\\ud800": "\\ud800"}}', 400, id="lone surrogate in a name"),
        pytest.param(b'{"input": {"prompt": ""}, "metadata": {"a": 1e999}}', 400, id="infinite"),
        pytest.param(b'{"input": {"prompt": "", "seed": ' + b"9" * 9000 + b"}}", 400, id="long number"),
        pytest.param(b'{"input": {}, "metadata": {"a": ' + b"[" * 40 + b"]" * 40 + b"}}", 400, id="deep"),
        pytest.param(b"[" * 50_000, 400, id="deeper"),
        pytest.param(b"[" + b"[]," * 1_000_000 + b"0]", 413, id="wide"),
    ],
)
def test_hostile_json_is_refused(service, content, status):
    refusal(service.http.post("/v1/jobs", content=content), status)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": {"prompt": "a cat \ud83d"}}, "input.prompt", "U+D83D at character 7"),
        ({"input": {"prompt": "", "seed": float("nan")}}, "input.seed", "is NaN"),
        ({"input": {"prompt": ""}, "metadata": {"a": [1, -float("inf")]}}, "metadata.a[1]", "is -Infinity"),
    ],
)
def test_a_value_that_json_cannot_hold_is_named(service, body, param, words):
    error = refusal(service.http.post("/v1/jobs", content=json.dumps(body)), 400)
    assert (error["param"], words in error["message"]) == (param, True), error


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_is_read(service, encoding):
    content = json.dumps({"input": {"prompt": "café"}}, ensure_ascii=False).encode(encoding)
    assert service.http.post("/v1/jobs/check", content=content).json()["input"]["prompt"] == "café"


def test_a_body_that_declares_too_much_is_refused_before_it_is_sent(service):
    connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=20)
    headers = {"Authorization": f"Bearer {service.key}", "Content-Length": "100000001"}
    connection.request("POST", "/v1/jobs", headers=headers)
    answer = connection.getresponse()
    assert (answer.status, json.load(answer)["error"]["code"]) == (413, "too_large")
    connection.close()


def test_limits_are_settings_and_a_chunked_body_meets_its_own(cluster):
    cluster.start_api(max_body_bytes=2000, max_queued=2, max_n=2)
    refusal(cluster.http.post("/v1/jobs", content=iter([b" " * 900] * 3)), 413)
    refusal(cluster.post(n=3), 400)
    cluster.submit()
    cluster.submit(priority="low")
    full = cluster.post()
    assert (refusal(full, 429)["code"], int(full.headers["retry-after"]) > 0) == ("queue_full", True)


@pytest.mark.parametrize(
    ("method", "path", "status", "param"),
    [
        ("GET", "/v1/nothing", 404, None),
        ("PUT", "/v1/jobs", 405, None),
        ("GET", "/v1/jobs/job_" + "0" * 28, 404, None),
        ("DELETE", "/v1/jobs/*", 404, None),
        ("GET", "/v1/jobs/x?wait=soon", 400, "wait"),
        ("GET", "/v1/jobs/x?wait=nan", 400, "wait"),
        ("GET", "/v1/jobs?status=done", 400, "status"),
        ("GET", "/v1/jobs?cursor=x", 400, "cursor"),
        ("GET", "/v1/models/other", 404, "model"),
    ],
)
def test_every_route_fails_in_the_one_shape(service, method, path, status, param):
    assert refusal(service.http.request(method, path), status)["param"] == param


# No colons, so that nothing drawn here is a URL that the server would fetch.
words = st.text(st.characters(codec="utf-8", exclude_characters=":"), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)
around = st.sampled_from(["model", "webhook", "priority", "deadline_seconds", "metadata"])
inside = st.sampled_from(["prompt", "images", "width", "size", "seed", "n", "true_cfg_scale"])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(around, values, max_size=1), st.dictionaries(inside, values, max_size=2))
def test_no_body_causes_a_server_error(service, outer, inner):
    assert service.http.post("/v1/jobs/check", json=outer | {"input": QUICK | inner}).status_code < 500
