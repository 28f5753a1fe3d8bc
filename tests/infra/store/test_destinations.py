"""A derived output that must move aside, through kills, races and restores of Redis."""

import asyncio
import hashlib
from itertools import count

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
        shape = {"content_type": "image/png", "width": 1, "height": 1, "seed": 0, "bytes": 1}
        for index, content in enumerate(contents):
            digest = hashlib.sha256(content.encode()).hexdigest()
            output = Output(index=index, key=f"outputs/{job.id}/{index}", sha256=digest, **shape)
            self.store.put(output.key, content.encode(), "image/png")
            await self.desk.leases.keep(job, output, RUN, 0)
        return await self.desk.queue.get(job.id)

    async def place(self, job, meanwhile=None, before="move", skipped=0):
        """`meanwhile` is awaited once, before a call to the store. By default Redis has just decided."""
        store, loop = open_store(self.settings), asyncio.get_running_loop()
        usual, calls = getattr(store, before), count()

        def call(*arguments):
            if meanwhile and next(calls) == skipped:
                asyncio.run_coroutine_threadsafe(meanwhile(), loop).result()
            return usual(*arguments)

        setattr(store, before, call)
        assert await Destinations(self.desk.database, store, self.desk.queue).place(job, job.outputs)

    async def erase(self, job):
        """With its destinations, and in the API's order."""
        self.store.delete([file.key for file in self.store.scan(f"outputs/{job.id}/")])
        await Destinations(self.desk.database, self.store, self.desk.queue).erase(job)
        await self.desk.queue.erase(job.id)

    async def finish(self, destination, *contents):
        job = await self.made(destination, *contents)
        await self.place(job)
        await self.desk.succeed(job)
        return await self.desk.queue.get(job.id)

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


async def test_an_erasure_follows_a_file_that_has_just_moved_aside(site):
    pair = await site.finish("m.png", "first", "second")
    await site.finish("m-2.png", "second")
    await site.erase(pair)
    assert site.files() == {"m-2": "second"}


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("moment", [("put", 2), ("move", 0), ("move", 1), ("move", 2), ("move", 3)])
async def test_a_file_that_is_erased_while_it_moves_aside_stays_under_neither_name(site, moment, is_killed):
    pair = await site.finish("m.png", "first", "second")
    mover = await site.made("m-2.png", "mover")
    left = []

    async def meanwhile():
        await site.erase(await site.desk.queue.get(pair.id))
        left.append(site.files())
        if is_killed:
            raise Killed

    try:
        await site.place(mover, meanwhile, *moment)
    except (Killed, Unavailable):
        await site.place(mover)
    assert site.files() == {"m-2": "mover"}
    assert b"second" not in [site.store.get(file.key) for file in site.store.scan("outputs/")]
    is_taken = moment == ("move", 3)  # The mover's note is in place, and its file is next.
    assert left == [{"m-2": "second"} if is_taken else {}]


async def test_no_job_takes_a_name_while_its_file_is_being_erased(site, monkeypatch):
    pair = await site.finish("m.png", "first", "second")
    rival = await site.made("m-2.png", "rival")
    loop, pieces = asyncio.get_running_loop(), site.store.pieces

    def read_and_race(key):
        yield from pieces(key)
        if key.endswith("m-2.png"):
            with pytest.raises(Unavailable):
                asyncio.run_coroutine_threadsafe(site.place(rival), loop).result()

    monkeypatch.setattr(site.store, "pieces", read_and_race)
    await site.erase(pair)
    await site.place(rival)
    assert site.files() == {"m-2": "rival"}
