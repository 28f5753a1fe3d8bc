import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from inkmill.pipeline.audio.sound import SoundFile
from inkmill.worker.native.player import Player
from tests.infra.conftest import desk  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.anyio

FRAME = np.full(1920, 0.5, np.float32)


async def speak(desk, player, stack, listened=True, frames=1):
    """A claimed job, and its sound."""
    job = await desk.submit()
    if listened:
        await desk.queue.listen(job.id)
    job = await desk.claim()
    sound = SoundFile("pcm", 24_000, 24_000, 1, "model", 0)
    stack.enter_context(player.playing(job, SimpleNamespace(audio=sound)))
    for _ in range(frames):
        sound.add(FRAME)
    return job, sound


async def first_chunk(desk, job):
    async with asyncio.timeout(30):
        while not (chunks := await desk.queue.chunks(await desk.queue.get(job.id), 0)):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return chunks[0]


async def test_each_of_a_crowd_gets_its_own_sound_and_a_lost_job_harms_no_other(desk):
    player = Player(desk.leases)
    with ExitStack() as stack:
        (lost, _), *others = crowd = [await speak(desk, player, stack, frames=0) for _ in range(40)]
        await desk.lapse(lost)
        for place, (_, sound) in enumerate(crowd):
            sound.add(np.full(24_000, place / 40, np.float32))
        for job, sound in others:
            assert await first_chunk(desk, job) == sound.since(0)
    assert len(desk.redis.keys("inkmill:2:audio:*")) == len(others)


async def test_sound_can_be_taken_back_until_someone_listens(desk):
    player = Player(desk.leases)
    with ExitStack() as stack:
        job, sound = await speak(desk, player, stack, listened=False, frames=13)
        await first_chunk(desk, (await speak(desk, player, stack))[0])
        assert sound.rewind(12 * len(FRAME))
        await desk.queue.listen(job.id)
        assert len(await first_chunk(desk, job)) == 12 * len(FRAME) * 2
        assert not sound.rewind(0)


async def test_where_redis_is_slow_a_first_chunk_waits_until_it_can_last(desk, monkeypatch):
    async def slowly(chunks, play=desk.leases.play):
        await asyncio.sleep(0.2)
        await play(chunks)
        has_played.set()

    has_played = asyncio.Event()
    monkeypatch.setattr(desk.leases, "play", slowly)
    player = Player(desk.leases)
    with ExitStack() as stack:
        await speak(desk, player, stack)
        await has_played.wait()
        short, sound = await speak(desk, player, stack)
        await first_chunk(desk, (await speak(desk, player, stack, frames=13))[0])
        for _ in range(12):
            sound.add(FRAME)
        assert len(await first_chunk(desk, short)) == 13 * len(FRAME) * 2
