"""Whether one key's hung receivers hold up another key's webhooks, or the API itself."""

import http.client
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import uvloop

from benchmarks.fleet.rig import installation, run
from benchmarks.fleet.wire import JOB, submit_many
from benchmarks.report import Report
from harness.cluster import Cluster
from harness.waiting import until


def health_milliseconds(cluster: Cluster, until_time: float) -> list[float]:
    connection = http.client.HTTPConnection("127.0.0.1", cluster.port)
    times = []
    while (began := time.monotonic()) < until_time:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        times.append(1000 * (time.monotonic() - began))
        time.sleep(0.01)
    return times


def webhook_seconds(cluster: Cluster) -> float:
    """From the request that ends a job to its webhook's arrival."""
    job = cluster.submit(webhook=cluster.receiver.url)
    began = time.time()
    cluster.cancel(job)
    return float(until(lambda: cluster.receiver.webhooks(job["id"]), 120)[0].time - began)


def measure(report: Report, webhooks: int, receivers: int, seconds: int) -> None:
    with installation() as cluster, ExitStack() as stack, ThreadPoolExecutor() as threads:
        key = cluster.create_key()
        for _ in range(receivers):  # Each takes connections, and never answers.
            hung = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
            body = JOB | {"group": "lot", "webhook": f"http://127.0.0.1:{hung.getsockname()[1]}"}
            uvloop.run(submit_many(cluster, key, webhooks // receivers, body))
        owner = stack.enter_context(cluster.client(key))

        end = time.monotonic() + seconds
        health = threads.submit(health_milliseconds, cluster, end)
        owed = owner.post("/v1/groups/lot/cancel").json()["counts"]["canceled"]
        delays = []
        while time.monotonic() < end:
            delays.append(webhook_seconds(cluster))
            time.sleep(0.25)
        timed_out = len(cluster.api.events("Webhook pending"))

    report.add("webhooks owed to hung receivers", owed, attempts_timed_out=timed_out)
    report.add(
        "another key's webhook, worst seconds", max(delays), at_most=1, median=statistics.median(delays)
    )
    times = health.result()
    report.add(
        "/healthz, worst ms", max(times), at_most=100, median=statistics.median(times), calls=len(times)
    )


if __name__ == "__main__":
    run(measure, __doc__, webhooks=2000, receivers=40, seconds=35)
