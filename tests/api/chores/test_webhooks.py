import socket
import threading
from contextlib import ExitStack
from email.utils import formatdate

import psutil
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from harness.receiver import Answer, Receiver
from harness.waiting import until
from inkmill.api.chores.webhooks import backoff_seconds, retry_after_seconds


def verifier(http):
    return Webhook(http.get("/v1/webhooks/secret").json()["secret"])


def delivery(cluster, job):
    return until(lambda: (state := cluster.get(job)["webhook"])["status"] != "pending" and state)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [({}, "succeeded"), ({"prompt": "[refuse]"}, "failed"), ({"deadline_seconds": 1e-6}, "failed")],
)
def test_a_job_sends_one_signed_webhook_however_it_ends(service, fields, ending):
    job = service.submit(webhook=f"{service.receiver.url}/hook", metadata={"name": "café"}, **fields)
    state = delivery(service, job)
    [call] = service.receiver.webhooks(job["id"])
    event = verifier(service.http).verify(call.body, call.headers)
    assert (event["type"], event["data"]["metadata"]) == (f"job.{ending}", {"name": "café"})
    assert event["timestamp"] == event["data"]["finished_at"]
    assert (state["status"], state["attempts"], state["last_status_code"]) == ("delivered", 1, 200)


def test_each_key_signs_with_its_own_secret(service):
    with service.client(service.create_key()) as http:
        job = service.submit(http=http, webhook=service.receiver.url)
        [call] = until(lambda: service.receiver.webhooks(job["id"]))
        assert verifier(http).verify(call.body, call.headers)["data"]["id"] == job["id"]
    with pytest.raises(WebhookVerificationError):
        verifier(service.http).verify(call.body, call.headers)


def test_a_retry_keeps_its_id_and_honours_retry_after(service):
    job = service.submit(
        webhook=service.receiver.serve("/busy", Answer(429, headers={"Retry-After": 2}), b"")
    )
    waiting = until(lambda: (state := service.get(job)["webhook"])["attempts"] and state)
    assert (waiting["status"], waiting["last_status_code"]) == ("pending", 429)
    assert waiting["next_attempt_at"] > waiting["last_attempt_at"]
    assert delivery(service, job)["attempts"] == 2
    first, second = service.receiver.webhooks(job["id"])
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert second.time - first.time >= 2
    assert first.json()["data"]["output"][0]["url"] != second.json()["data"]["output"][0]["url"]


def test_a_receiver_that_says_gone_is_not_tried_again(service):
    state = delivery(service, service.submit(webhook=service.receiver.serve("/no-more", Answer(410))))
    assert (state["status"], state["attempts"]) == ("failed", 1)


def cancel_with_webhook(cluster, url):
    job = cluster.submit(webhook=url)
    return cluster.http.post(f"/v1/jobs/{job['id']}/cancel").json()


def test_a_receiver_that_hangs_delays_no_other(cluster):
    cluster.start_api(webhook_timeout_seconds=60)
    slow, release = Receiver(), threading.Event()
    stuck = [cancel_with_webhook(cluster, slow.serve("/", Answer(after=release))) for _ in range(70)]
    assert delivery(cluster, cancel_with_webhook(cluster, cluster.receiver.url))["status"] == "delivered"
    assert cluster.receiver.calls[0].json()["type"] == "job.canceled"
    until(lambda: len(slow.calls) == 64)
    release.set()
    assert [delivery(cluster, job)["attempts"] for job in stuck] == [1] * 70
    slow.close()


def test_a_webhook_in_flight_outlives_the_api_and_redis(cluster):
    cluster.settings |= {"webhook_timeout_seconds": 1, "lease_seconds": 1}
    cluster.start_api()
    before, release = verifier(cluster.http), threading.Event()
    job = cancel_with_webhook(cluster, cluster.receiver.serve("/", Answer(after=release), b""))
    until(lambda: cluster.receiver.calls)
    cluster.api.kill()
    cluster.redis.kill()
    release.set()
    cluster.redis.start()
    cluster.start_api()
    assert delivery(cluster, job)["status"] == "delivered"
    assert before.verify(cluster.receiver.calls[-1].body, cluster.receiver.calls[-1].headers)
    assert len({call.headers["webhook-id"] for call in cluster.receiver.calls}) == 1


def test_retries_end_when_their_time_is_up(cluster):
    cluster.start_api(webhook_retry_seconds=1)
    state = delivery(cluster, cancel_with_webhook(cluster, cluster.receiver.serve("/", Answer(500))))
    assert (state["status"], state["next_attempt_at"], "500" in state["last_error"]) == ("failed", None, True)


def test_backoff_doubles_with_jitter_up_to_an_hour():
    for attempts, middle in ((1, 1), (5, 16), (13, 3600), (5000, 3600)):
        draws = {backoff_seconds(attempts) for _ in range(20)}
        assert len(draws) > 1
        assert 0.75 * middle <= min(draws) <= max(draws) <= 1.25 * middle


def test_retry_after_is_seconds_or_a_date():
    headers = ["30", formatdate(1090, usegmt=True), formatdate(5), "-4", "nan", "soon", ""]
    assert [retry_after_seconds(header, now=1000) for header in headers] == [30, 90, 0, 0, 0, 0, 0]


def test_one_keys_many_hung_receivers_delay_no_other_key(cluster):
    cluster.start_api(webhook_timeout_seconds=200)
    with ExitStack() as stack, cluster.client(cluster.create_key()) as http:
        hung = [stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=99)) for _ in range(17)]
        for server in hung:
            url = f"http://127.0.0.1:{server.getsockname()[1]}"
            for _ in range(16):
                cluster.submit(http=http, webhook=url, group="lot")
        http.post("/v1/groups/lot/cancel").raise_for_status()
        assert delivery(cluster, cancel_with_webhook(cluster, cluster.receiver.url))["status"] == "delivered"
        ports = {server.getsockname()[1] for server in hung}

        def under_way():
            connections = psutil.Process(cluster.api.pid).net_connections()
            return sum(bool(each.raddr) and each.raddr.port in ports for each in connections)

        assert until(lambda: under_way() >= 200 and under_way()) <= 1024 / 5 + 1
