"""A derived output that must move aside, through kills, races and restores of Redis."""

import asyncio

import pytest

from inkmill.infra.errors import Unavailable
from inkmill.infra.queue.job import Order, Output, new_id
from inkmill.infra.queue.jobs import Admission
from inkmill.infra.queue.quota import Quota
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.settings import Settings
from inkmill.infra.store import open_store
from inkmill.infra.store.destinations import Destinations
from tests.infra.conftest import MODEL, RUN

pytestmark = pytest.mark.anyio

FOLDER = "destinations/a/"


class Killed(Exception):
    pass


class Site:
    def __init__(self, desk, folder):
        self.desk = desk
        self.settings = Settings(store=str(folder))
        self.store = open_store(self.settings)

    async def made(self, destination, *contents):
        """A claimed job with these outputs, which has placed none."""
        order = Order(input={}, outputs=len(contents), steps=1, destination=destination)
        await self.desk.queue.submit(Admission(new_id("a", None), "a", MODEL, "", Quota()), order, cost=1)
        job = await self.desk.claim()
        shape = {"content_type": "image/png", "width": 1, "height": 1, "seed": 0, "bytes": 1, "sha256": ""}
        for index, content in enumerate(contents):
            output = Output(index=index, key=f"outputs/{job.id}/{index}", **shape)
            self.store.put(output.key, content.encode(), "image/png")
            await self.desk.leases.keep(job, output, RUN, 0)
        return await self.desk.queue.get(job.id)

    async def place(self, job, before_moving=None):
        """`before_moving` is awaited once, when Redis has decided and nothing has moved."""
        store, loop = open_store(self.settings), asyncio.get_running_loop()

        def move(source, target):
            store.move = self.store.move
            asyncio.run_coroutine_threadsafe(before_moving(), loop).result()
            return self.store.move(source, target)

        if before_moving:
            store.move = move
        assert await Destinations(self.desk.database, store, self.desk.queue).place(job, job.outputs)

    async def finish(self, destination, *contents):
        job = await self.made(destination, *contents)
        await self.place(job)
        await self.desk.succeed(job)
        return job

    def files(self):
        keys = [file.key for file in self.store.scan(FOLDER)]
        return {key.removeprefix(FOLDER).removesuffix(".png"): self.store.get(key).decode() for key in keys}


@pytest.fixture
def site(desk, tmp_path):
    return Site(desk, tmp_path)


async def kill():
    raise Killed


async def test_a_file_that_is_moving_aside_survives_a_job_that_asks_for_its_new_name(site):
    pair = await site.finish("m.png", "first", "second")
    await site.desk.queue.erase(pair.id)
    mover, rival = await site.made("m-2.png", "mover"), await site.made("m-2_1.png", "rival")

    async def meanwhile():
        with pytest.raises(Unavailable):
            await site.place(rival)

    await site.place(mover, meanwhile)
    await site.desk.succeed(mover)
    await site.place(rival)
    assert site.files() == {"m": "first", "m-2": "mover", "m-2_1": "rival", "m-2_1_1": "second"}
    await site.desk.succeed(rival)
    for job in (mover, rival):
        await site.desk.queue.erase(job.id)
    assert not site.desk.redis.exists(Key.HOLDERS("a"))


async def test_a_file_stays_if_the_worker_that_took_over_its_move_is_killed(site):
    pair = await site.finish("m.png", "first", "second")
    await site.desk.queue.erase(pair.id)
    early, late = await site.made("m-2.png", "early"), await site.made("m-2.png", "late")

    async def meanwhile():
        with pytest.raises(Killed):
            await site.place(late, kill)

    with pytest.raises(Unavailable):
        await site.place(early, meanwhile)
    for job in (late, early):
        await site.place(job)
    assert site.files() == {"m": "first", "m-2": "late", "m-2_1": "second"}


async def test_a_second_attempt_follows_an_output_that_moved_aside_after_its_claim(site):
    pair = await site.made("m.png", "first", "second")
    with pytest.raises(Killed):
        await site.place(pair, kill)
    pair = await site.desk.queue.get(pair.id)
    await site.finish("m-2.png", "named")
    await site.place(pair)
    pair = await site.desk.queue.get(pair.id)
    assert (pair.placed[1], pair.displaced) == (f"{FOLDER}m-2_1.png", [])
    assert site.files() == {"m": "first", "m-2": "named", "m-2_1": "second"}


async def test_a_file_moves_aside_when_a_restored_redis_has_its_job_without_outputs(site):
    pair = await site.finish("m.png", "first", "second")
    site.desk.redis.hdel(Key.JOB(pair.id), "output:0", "output:1", "placed")
    site.desk.redis.delete(Key.HOLDERS("a"))
    await site.finish("m-2.png", "named")
    assert site.files() == {"m": "first", "m-2": "named", "m-2_1": "second"}


async def test_a_name_that_was_asked_for_since_the_backup_is_passed_over(site):
    await site.finish("m.png", "first", "second")
    backup = site.desk.redis.hgetall(Key.HOLDERS("a"))
    await site.finish("m-2.png", "named")
    site.desk.redis.delete(Key.HOLDERS("a"))
    site.desk.redis.hset(Key.HOLDERS("a"), mapping=backup)
    await site.finish("m.png", "third", "fourth")
    assert site.files() == {"m": "third", "m-2": "named", "m-2_1": "fourth"}
