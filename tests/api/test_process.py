import json
import socket

from harness.waiting import until


def hold_waits(cluster, job, count):
    request = f"GET /v1/jobs/{job['id']}?wait=100 HTTP/1.0\r\nAuthorization: Bearer {cluster.key}\r\n\r\n"
    reads = lambda: cluster.redis.client.info("commandstats")["cmdstat_hgetall"]["calls"]  # noqa: E731
    before, connections = (
        reads(),
        [socket.create_connection(("127.0.0.1", cluster.port), 60) for _ in range(count)],
    )
    for connection in connections:
        connection.sendall(request.encode())
    until(lambda: reads() >= before + 2 * count)
    return connections


def status_heard(connection):
    with connection, connection.makefile("rb") as answer:
        return json.loads(answer.read().partition(b"\r\n\r\n")[2])["status"]


def test_many_waiting_clients_share_a_few_redis_connections_and_outlast_its_restart(cluster):
    cluster.start_api()
    job = cluster.submit()
    waiting = hold_waits(cluster, job, 300)
    assert len(cluster.redis.client.client_list()) <= 8

    cluster.redis.kill()
    for refused in (cluster.post(), cluster.http.get("/readyz")):
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "redis_unavailable")
        assert refused.headers["retry-after"]
    assert cluster.http.get("/healthz").status_code == 200
    cluster.redis.start()
    cluster.http.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
    assert set(map(status_heard, waiting)) == {"canceled"}


def test_sigterm_answers_those_who_wait_and_exits_cleanly(cluster):
    cluster.start_api()
    [waiting] = hold_waits(cluster, cluster.submit(), 1)
    cluster.api.terminate()
    assert (status_heard(waiting), cluster.api.wait()) == ("queued", 0)


def test_a_wait_ends_when_its_client_hangs_up(cluster):
    cluster.start_api()
    job = cluster.submit()
    [waiting] = hold_waits(cluster, job, 1)
    waiting.close()
    until(lambda: 'route="/v1/jobs/{job_id}",status="499"' in cluster.http.get("/metrics").text)


def test_deadlines_are_kept_with_no_worker_alive(cluster):
    cluster.start_api(lease_seconds=1)
    assert (
        cluster.finish(cluster.submit(deadline_seconds=0.1), "failed")["error"]["code"] == "deadline_exceeded"
    )


def test_a_folders_link_needs_no_key_outlives_the_api_cannot_be_altered_and_expires(cluster):
    cluster.start_api()
    cluster.start_worker()
    job = cluster.finish(cluster.submit(n=2))
    link = job["output"][0]["url"]
    cluster.api.kill()
    cluster.start_api(url_seconds=1)
    with cluster.client(None) as stranger:
        assert stranger.get(link).headers["content-type"] == "image/png"
        for altered in (link.replace("-0.png", "-1.png"), link.replace("expires=", "expires=9"), link + "é"):
            assert stranger.get(altered).status_code == 403
        brief = cluster.get(job)["output"][0]["url"]
        until(lambda: stranger.get(brief).status_code == 403)

    cluster.api.kill()
    cluster.start_api(cdn_url="https://cdn.invalid/images/")
    [output, _] = cluster.get(job)["output"]
    assert output["url"] == f"https://cdn.invalid/images/{output['key']}"


def test_a_store_that_refuses_or_a_port_in_use_stops_the_api_with_the_reason(cluster):
    (cluster.folder / "file").touch()
    no_store = cluster.run("api", store=cluster.folder / "file")
    no_port = cluster.run("api", port=cluster.receiver.port)
    assert (no_store.wait(), "--store" in no_store.log) == (2, True)
    assert (no_port.wait(), "in use" in no_port.log) == (2, True)
