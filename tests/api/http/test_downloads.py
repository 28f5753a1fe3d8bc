import random
from contextlib import ExitStack

import httpx
import psutil
import pytest


@pytest.mark.parametrize("route", ["audio", "outputs/0"])
def test_slow_clients_hold_little_of_a_large_output_in_the_api(puppet, route):
    job = puppet.http.post("/v1/jobs", json={"input": {"prompt": "a book"}}).json()
    sound = random.Random(0).randbytes(30_000_000)
    puppet.claim().succeed(sound)
    [api] = [child for child in psutil.Process().children() if "harness.puppet" in child.cmdline()]
    before = api.memory_info().rss
    with ExitStack() as stack:
        path = f"/v1/jobs/{job['id']}/{route}"
        streams = [stack.enter_context(puppet.http.stream("GET", path)).iter_bytes() for _ in range(4)]
        firsts = [next(stream) for stream in streams]
        assert api.memory_info().rss - before < len(sound) / 2
        assert firsts[0] + b"".join(streams[0]) == sound


def test_a_browser_must_ask_again_for_a_link_and_then_learns_that_it_was_erased(puppet, service):
    spoken = puppet.http.post("/v1/jobs", json={"input": {"prompt": "a word"}}).json()
    puppet.claim().succeed(b"sound")
    for cluster, job in ((puppet, spoken), (service, service.submit())):
        url = cluster.finish(job)["output"][0]["url"]
        linked, direct = httpx.get(url), cluster.http.get(f"/v1/jobs/{job['id']}/outputs/0")
        assert linked.content == direct.content
        assert linked.headers["cache-control"] == direct.headers["cache-control"] == "private, no-cache"
        cached = {"If-None-Match": linked.headers["etag"]}
        assert httpx.get(url, headers=cached).status_code == 304
        cluster.http.delete(f"/v1/jobs/{job['id']}").raise_for_status()
        assert httpx.get(url, headers=cached).status_code == 404
