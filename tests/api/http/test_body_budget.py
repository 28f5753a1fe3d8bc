import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.waiting import until
from inkmill.api.http.body_budget import BodyBudget, RequestBody
from inkmill.infra.errors import Stalled, TooMany

LARGEST = 1_000_000


class Sender:
    """A client that declares a body of `size`, or none, and sends what is put in `chunks`."""

    def __init__(self, room, owner, size=LARGEST):
        self.chunks, self.asked = asyncio.Queue(), 0
        headers = [(b"content-length", b"%d" % size)] if size else []
        self.upload = RequestBody({"headers": headers, "state": {"owner": owner}}, self._receive, room)
        self.reading = asyncio.create_task(self._read())

    async def _receive(self):
        self.asked += 1
        return {"body": await self.chunks.get(), "more_body": True}

    async def _read(self):
        while True:
            await self.upload.receive()


async def asked(senders):
    for _ in range(5):
        await asyncio.sleep(0)
    return [sender.asked for sender in senders]


@pytest.mark.anyio
async def test_large_bodies_are_read_only_while_there_is_room_and_no_owner_takes_it_all():
    room = BodyBudget(LARGEST)
    senders = [Sender(room, owner) for owner in "aaabbc"]
    small, chunked = Sender(room, "a", 1000), Sender(room, "d", None)
    chunked.chunks.put_nowait(bytes(300_000))
    assert await asked([*senders, small, chunked]) == [1, 1, 0, 1, 1, 0, 1, 1]
    senders[3].upload.release()
    assert await asked([*senders, chunked]) == [1, 1, 0, 1, 1, 1, 1]
    for sender in senders[:2]:
        sender.upload.release()
    assert await asked([*senders, chunked]) == [1, 1, 1, 1, 1, 1, 2]


@pytest.mark.anyio
async def test_neither_a_stalled_body_nor_the_wait_for_room_lasts_for_ever(monkeypatch):
    monkeypatch.setattr("inkmill.api.http.body_budget._PATIENCE_SECONDS", 0.01)
    room = BodyBudget(LARGEST)
    errors = await asyncio.gather(*(Sender(room, "a").reading for _ in range(3)), return_exceptions=True)
    assert [type(error) for error in errors] == [Stalled, Stalled, TooMany]


def test_room_is_given_back_by_a_request_that_is_refused_or_only_waits(cluster):
    cluster.start_api(max_body_bytes=LARGEST)
    body = b'{"input": {"prompt": ""}}'.ljust(LARGEST)
    assert [cluster.http.post("/v1/jobs", content=body[1:]).status_code for _ in range(3)] == [400] * 3
    with ThreadPoolExecutor(5) as pool:
        headers = {"Prefer": "wait=100"}
        posts = [pool.submit(cluster.http.post, "/v1/jobs", content=body, headers=headers) for _ in range(5)]
        until(lambda: cluster.fleet()["models"]["sandbox"]["queued"] == 5)
        cluster.api.terminate()
    assert [post.result().status_code for post in posts] == [202] * 5


def test_refused_bodies_do_not_pile_up(cluster):
    size = 40_000_000  # past what malloc keeps for itself
    api = psutil.Process(cluster.start_api(max_body_bytes=size).pid)
    before, body = api.memory_info().rss, b'{"input": '.ljust(size)
    assert [cluster.http.post("/v1/jobs", content=body).status_code for _ in range(5)] == [400] * 5
    assert api.memory_info().rss - before < 3 * size
