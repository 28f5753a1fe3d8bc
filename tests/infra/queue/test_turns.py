"""Fair turns between owners, their limits, and which worker gets a job."""

import asyncio
import random
from collections import Counter

import pytest

from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.queue.fleet import ModelCard
from inkmill.infra.queue.job import Priority
from inkmill.infra.queue.leases import GuestRoom, Leases, Progress, Standing
from inkmill.infra.queue.quota import Quota
from inkmill.infra.redis.keyspace import Key
from tests.infra.conftest import MODEL

pytestmark = pytest.mark.anyio


async def drain(desk):
    jobs = []
    while job := await desk.claim():
        jobs.append(job)
        await desk.succeed(job, gpu_seconds=job.cost, cost=job.cost)
    return jobs


def worker(desk, name, native=True):
    return Leases(desk.database, name, MODEL, 600, native=native)


async def test_ten_owners_whose_jobs_differ_fiftyfold_are_served_equal_cost(desk):
    for number, cost in enumerate([1, 4, 6, 8, 10, 15, 20, 25, 40, 50]):
        await asyncio.gather(*(desk.submit(cost, owner=f"owner{number}") for _ in range(620 // cost + 1)))
    served = Counter()
    while served.total() < 5600:
        job = await desk.claim()
        served[job.owner] += job.cost
    assert len(served) == 10
    assert all(abs(cost - 560) <= 50 for cost in served.values())


@pytest.mark.parametrize("seed", range(3))
async def test_positions_and_estimates_foretell_the_order_in_which_jobs_run(desk, seed):
    chance = random.Random(seed)
    await desk.add_worker()
    ids = []
    for number in range(80):
        ids.append((await desk.submit(chance.choice([1, 1, 2, 7.5]), owner=chance.choice("abcde"))).id)
        if number % 8 == 7:
            await desk.succeed(job := await desk.claim(), gpu_seconds=job.cost, cost=job.cost)
    waiting = [job for job in await desk.queue.get_many(ids) if job.status == "queued"]
    foretold = sorted(waiting, key=lambda job: job.position)

    ran = await drain(desk)

    assert [job.id for job in ran] == [job.id for job in foretold]
    assert [job.position for job in foretold] == list(range(len(ran)))
    for place, job in enumerate(foretold):
        assert job.eta_seconds == pytest.approx(sum(each.cost for each in ran[: place + 1]))
    for owner in "abcde":
        assert [job.id for job in ran if job.owner == owner] == [
            job.id for job in waiting if job.owner == owner
        ]


@pytest.mark.parametrize("scale", [1, 5e-7], ids=["a full-size model", "the sandbox"])
async def test_owners_get_equal_time_even_where_their_costs_were_foretold_wrongly(desk, scale):
    cost_and_seconds = {"cached": (2, 1), "dearer": (1.6, 4), "exact": (8, 8), "cheaper": (40, 25)}
    for owner, (cost, seconds) in cost_and_seconds.items():
        await asyncio.gather(*(desk.submit(scale * cost, owner=owner) for _ in range(900 // seconds)))
    for horizon in (150, 400):  # The first is for learning how wrong the costs are.
        served = Counter()
        while served["cheaper"] < horizon:
            job = await desk.claim()
            seconds = cost_and_seconds[job.owner][1]
            served[job.owner] += seconds
            await desk.succeed(job, gpu_seconds=seconds, cost=job.cost)
    assert dict(served) == pytest.approx(dict.fromkeys(cost_and_seconds, 400), rel=0.05)


async def test_with_many_owners_a_position_is_close(desk):
    jobs = [await desk.submit(1 + owner % 3, owner=f"owner{owner}") for owner in range(60) for _ in range(5)]
    foretold = {job.id: job.position for job in await desk.queue.get_many([job.id for job in jobs])}
    for place, job in enumerate(await drain(desk)):
        assert foretold[job.id] == pytest.approx(place, rel=0.15, abs=3)


async def test_submit_poll_and_claim_run_hardly_more_commands_when_many_more_owners_and_jobs_wait(desk):
    async def commands(call):
        desk.redis.config_resetstat()
        await call
        return desk.redis.info("stats")["total_commands_processed"]

    counts = []
    for owners, jobs_each in ((20, 5), (200, 10)):
        lots = [desk.submit(owner=f"owner{owner}") for owner in range(owners) for _ in range(jobs_each)]
        last = (await asyncio.gather(*lots))[-1]
        calls = (desk.submit(owner="owner0"), desk.queue.get(last.id), desk.claim())
        counts.append([await commands(call) for call in calls])
    short, long = counts
    assert min(short) > 20, "the commands within scripts were not counted"
    assert all(more <= 1.5 * few for few, more in zip(short, long, strict=True)), counts


async def test_a_newcomer_goes_next_and_what_an_owner_canceled_does_not_count_against_it(desk):
    lot = [await desk.submit(owner="a") for _ in range(50)]
    for _ in range(50):
        await desk.submit(owner="b")
    await desk.claim()
    assert (await desk.submit(0.2, owner="c")).position == 0
    for job in lot[1:-1]:
        await desk.queue.cancel(job.id)
    assert lot[-1].id in [job.id for job in (await drain(desk))[:4]]


async def test_an_owner_that_sends_one_long_job_at_a_time_gets_no_more_than_its_share(desk):
    for _ in range(100):
        await desk.submit(1, owner="many")
    await desk.submit(10, owner="one")
    served = Counter()
    while served["many"] < 100:
        job = await desk.claim()
        served[job.owner] += job.cost
        if job.owner == "one":
            await desk.submit(10, owner="one")
    assert 90 <= served["one"] <= 110


async def test_max_running_holds_back_only_its_key_and_a_change_applies_at_once(desk):
    keyring = Keyring(desk.database)
    key = await keyring.identify(await keyring.create("capped", Quota(max_running=1)))
    capped = [await desk.submit(owner=key.id) for _ in range(4)]
    other = await desk.submit(9)
    first = await desk.claim()
    assert [first.id, (await desk.claim()).id, await desk.claim()] == [capped[0].id, other.id, None]
    await desk.succeed(first)
    assert [(await desk.claim()).id, await desk.claim()] == [capped[1].id, None]
    await keyring.change(key, {"max_running": None})
    assert [job.id for job in await drain(desk)] == [job.id for job in capped[2:]]


async def test_a_key_at_its_limit_has_its_jobs_started_in_order_across_models(desk):
    keyring = Keyring(desk.database)
    key = await keyring.identify(await keyring.create("capped", Quota(max_running=1)))
    card = ModelCard(revision=None, device="cpu", precision="fp32", pace=1, start_seconds=1)
    for model in (MODEL, "speech", "unserved"):
        await desk.fleet.publish_card(model, card)
    await desk.add_worker()
    speaker = await desk.add_worker(model="speech")
    speaking = Leases(desk.database, speaker.id, "speech", 600)
    await desk.submit(owner=key.id, model="unserved")
    first, speech, last = [await desk.submit(owner=key.id, model=each) for each in (MODEL, "speech", MODEL)]
    assert await speaking.claim(list(Priority), empty=True) is None
    claimed = await desk.claim()
    assert claimed.id == first.id
    with desk.redis.pubsub() as news:
        news.subscribe(Key.WORKER_NEWS(speaker.id))
        assert news.get_message(timeout=30)["type"] == "subscribe"
        await desk.succeed(claimed)
        assert news.get_message(timeout=30)["data"] == b"queued"
    assert await desk.claim() is None
    claimed = await speaking.claim(list(Priority), empty=True)
    assert claimed.id == speech.id
    await desk.succeed(claimed)
    assert (await desk.claim()).id == last.id


async def test_a_job_waits_for_a_native_worker_if_it_must_and_holds_up_no_other(desk):
    await desk.add_worker(native=False)
    special = await desk.submit(native_only=True)
    plain = await desk.submit()
    assert (special.waiting_for_worker, plain.waiting_for_worker) == (True, False)
    partly_able = worker(desk, "partly", native=False)
    assert (await partly_able.claim(list(Priority), empty=True)).id == plain.id
    assert await partly_able.claim(list(Priority), empty=True) is None
    later = await desk.submit(0.1)
    able = worker(desk, "able")
    assert [(await able.claim(list(Priority), empty=True)).id for _ in range(2)] == [special.id, later.id]


async def test_a_full_worker_takes_a_short_job_of_another_owner_but_not_beyond_that_owners_share(desk):
    for owner in ("host", "host", "long", "long"):
        await desk.submit(10, owner=owner)
    await desk.claim()
    guest = GuestRoom(list(Priority), cost_below=5, other_than=["host"])
    assert await desk.leases.claim([], empty=False, guest=guest) is None
    for _ in range(8):
        await desk.submit(3, owner="short")
    taken = [await desk.leases.claim([], empty=False, guest=guest) for _ in range(5)]
    assert [job and job.owner for job in taken] == ["short"] * 3 + [None] * 2


async def test_a_job_that_has_not_begun_goes_to_the_worker_that_is_free_first(desk):
    await desk.submit(100)
    reserve = await desk.submit(1)
    running = await desk.claim()
    held = await desk.claim(empty=False)
    await desk.leases.renew([Progress(held.id, held.token, False, 0, 1, cost_ahead=100)])
    desk.redis.hincrbyfloat(Key.JOB(held.id), "claimed", 300)
    idle = worker(desk, "idle")
    assert await idle.claim(list(Priority), empty=True) is None, "it may have begun a moment ago"
    desk.redis.hincrbyfloat(Key.JOB(held.id), "claimed", -600)
    await desk.submit(1)
    moved = await idle.claim(list(Priority), empty=True)
    assert (moved.id, moved.attempts, moved.alone) == (reserve.id, 1, False)
    standings = await desk.leases.renew(
        [Progress(job.id, job.token, True, 0, 1, 0) for job in (running, held)]
    )
    assert standings == [Standing.HELD, Standing.LOST]


async def test_rqs_list_sheds_the_jobs_that_left_from_deep_within_it(desk):
    for owner in "abc":
        await asyncio.gather(*(desk.submit(owner=owner) for _ in range(260)))
    for _ in range(540):
        await desk.claim()
    listed = desk.redis.lrange(Key.RQ_QUEUE(f"{MODEL}:normal"), 0, -1)
    assert sorted(listed) == sorted(desk.redis.zrange(Key.LINE(f"{MODEL}:normal"), 0, -1))
