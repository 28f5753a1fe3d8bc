import random
import time
from contextlib import AsyncExitStack
from functools import partial

import pytest

from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.errors import KeyRevoked, TooMany, Unavailable
from inkmill.infra.queue.job import Failure, Priority, Status
from inkmill.infra.queue.leases import Leases, Progress, Standing
from inkmill.infra.queue.outbox import Outbox
from inkmill.infra.queue.quota import Quota
from inkmill.infra.redis.keyspace import Key
from tests.infra.conftest import MODEL

pytestmark = pytest.mark.anyio


def progress(job, begun=True, cost_left=1):
    return Progress(job.id, job.token, begun, 1, cost_left, 0)


async def test_jobs_are_claimed_by_priority_and_then_by_arrival(desk):
    low, first, high, second = [await desk.submit(priority=p) for p in ("low", "normal", "high", "normal")]
    expected = [high.id, first.id, second.id, low.id]
    assert [job.position for job in await desk.queue.get_many(expected)] == [0, 1, 2, 3]
    assert [(await desk.claim()).id for _ in expected] == expected
    assert await desk.claim() is None


async def test_a_worker_whose_lease_lapsed_can_change_nothing(desk):
    await desk.submit()
    stale = await desk.claim()
    await desk.lapse(stale)
    fresh = await desk.claim()
    assert await desk.leases.renew([progress(stale), progress(fresh)]) == [Standing.LOST, Standing.HELD]
    assert not await desk.keep(stale)
    assert not await desk.succeed(stale)
    assert not await desk.leases.release(stale)
    assert await desk.keep(fresh)
    assert await desk.succeed(fresh)
    assert await desk.keep(fresh), "a repeat after a lost reply must not make the worker delete its upload"
    job = await desk.queue.get(fresh.id)
    assert (job.status, job.attempts, job.outputs[0].key) == (Status.SUCCEEDED, 2, fresh.token)


async def test_the_third_crash_fails_a_job(desk):
    job = await desk.submit()
    for attempt in (1, 2, 3):
        claimed = await desk.claim()
        assert (claimed.attempts, claimed.alone) == (attempt, attempt > 1)
        await desk.lapse(claimed)
    job = await desk.queue.get(job.id)
    assert (job.status, job.error.code, job.attempts) == (Status.FAILED, "worker_crashed", 3)


async def test_a_job_of_a_crowd_runs_alone_only_after_its_second_crash(desk):
    await desk.submit()
    for attempt in (1, 2, 3):
        claimed = await desk.leases.claim(list(Priority), empty=True, crowded=True)
        assert (claimed.attempts, claimed.alone) == (attempt, attempt == 3)
        await desk.lapse(claimed)


async def test_a_crash_is_free_for_a_job_that_had_not_begun_and_keeps_the_order(desk):
    for _ in range(4):
        await desk.submit()
    held = [await desk.claim(), await desk.claim(empty=False), await desk.claim(empty=False)]
    await desk.leases.renew([progress(held[1]), progress(held[2], begun=False)])
    await desk.lapse(*held)
    jobs = await desk.queue.get_many([job.id for job in held])
    assert [(job.attempts, job.position) for job in jobs] == [(1, 0), (1, 1), (0, 2)]
    assert await desk.claim(empty=False) is None, "a job that was in a crash waits for an empty worker"


async def test_jobs_whose_leases_end_together_return_in_their_order_of_arrival(desk):
    ids = [(await desk.submit()).id for _ in range(8)]
    await desk.lapse(*[await desk.claim(empty=False) for _ in ids])
    assert [job.position for job in await desk.queue.get_many(ids)] == list(range(8))


async def test_while_a_worker_is_silent_busy_ones_take_only_urgent_jobs_and_so_are_free_for_its_own(desk):
    for _ in range(3):
        await desk.submit()
    silent = await desk.claim()
    desk.redis.zincrby(Key.LEASES(), -0.6 * desk.settings.lease_seconds, silent.id)
    assert await desk.claim(empty=False) is None
    urgent = await desk.submit(priority=Priority.HIGH)
    assert (await desk.claim(empty=False)).id == urgent.id
    assert await desk.claim(empty=True)
    await desk.leases.renew([progress(silent)])
    assert await desk.claim(empty=False)


async def test_a_released_job_goes_to_the_front_uncharged_with_its_outputs(desk):
    await desk.submit(outputs=2)
    await desk.submit()
    claimed = await desk.claim()
    await desk.keep(claimed, 1)
    await desk.leases.release(claimed)
    again = await desk.claim(empty=False)
    assert (again.id, again.attempts, [output.index for output in again.outputs]) == (claimed.id, 1, [1])


async def test_leases_are_spared_for_one_lease_after_redis_was_away(desk):
    await desk.submit()
    job = await desk.claim()
    desk.redis.hset(Key.INSTALLATION(), mapping={"reaped_at": 1, "reap_from": 1})
    desk.redis.zadd(Key.LEASES(), {job.id: 1})
    await desk.queue.reap()
    assert await desk.leases.renew([progress(job)]) == [Standing.HELD]


async def test_a_job_past_its_deadline_is_never_started(desk):
    late, next_one = await desk.submit(deadline_seconds=1e-9), await desk.submit()
    assert (await desk.claim()).id == next_one.id
    assert (await desk.queue.get(late.id)).error.code == "deadline_exceeded"


async def test_an_estimate_follows_the_cost_ahead_the_workers_and_their_pace(desk):
    await desk.submit()
    await desk.succeed(await desk.claim(), gpu_seconds=3, cost=1)
    jobs = [await desk.submit(cost) for cost in (10, 30, 2)]
    assert (jobs[2].eta_seconds, jobs[2].waiting_for_worker) == (None, True)
    for state in ("idle", "busy", "loading", "draining"):
        await desk.add_worker(state)
    await desk.claim()
    assert (await desk.queue.get(jobs[2].id)).eta_seconds == pytest.approx(3 * ((10 + 30) / 2 + 2))


async def test_a_new_job_wakes_the_worker_that_can_begin_soonest_and_is_estimated_on_that_one(desk):
    async with AsyncExitStack() as stack:
        workers, began = {}, time.monotonic()
        for costs in [(300,), (40, 60), (), (200,)]:
            leases, _ = workers[sum(costs)] = await stack.enter_async_context(desk.listening_worker())
            for index, cost in enumerate(costs):
                await desk.submit(cost)
                held = await leases.claim(list(Priority), empty=not index)
                await leases.renew([progress(held, cost_left=sum(costs[: index + 1]))])
        await leases.renew([progress(held, cost_left=50)])
        workers[50] = workers.pop(200)
        for seconds_left, (leases, _) in workers.items():
            assert await leases.claim(list(Priority), empty=not seconds_left) is None

        for seconds_left, (leases, news) in sorted(workers.items()):
            accepted = await desk.submit(2)
            assert news.get_message(timeout=30)["data"] == b"queued"
            claimed = await leases.claim(list(Priority), empty=not seconds_left)
            passed = time.monotonic() - began
            for job in (accepted, claimed):
                assert seconds_left + 2 - passed <= job.eta_seconds <= seconds_left + 2.01


async def test_an_estimate_counts_the_wait_for_a_model_on_a_shared_device(desk):
    worker = await desk.add_worker()
    away = {"switch_seconds": 5, "rivals": ("rival",), "patience_seconds": 30, "resident": False}
    await desk.fleet.report(worker.model_copy(update=away))
    job = await desk.submit(2)

    async def estimate():
        return (await desk.queue.get(job.id)).eta_seconds

    assert await estimate() == pytest.approx(7)
    # A lower priority never passes it, its own does within its patience, and a higher one always does.
    for priority, cost, seconds in [
        ("low", 100, 7),
        ("normal", 10, 17),
        ("normal", 90, 37),
        ("high", 50, 87),
    ]:
        await desk.submit(cost, model="rival", priority=Priority(priority))
        assert await estimate() == pytest.approx(seconds)
    await Leases(desk.database, worker.id, MODEL, 600).claim(list(Priority), empty=True)
    await desk.fleet.report(worker.model_copy(update=away | {"switch_seconds": 500, "patience_seconds": 0}))
    assert 550 <= await estimate() <= 552


async def test_canceled_jobs_do_not_count_towards_an_estimate(desk):
    await desk.add_worker()
    jobs = [await desk.submit() for _ in range(100)]
    for job in jobs[1:-1:2]:
        await desk.queue.cancel(job.id)
    last = await desk.queue.get(jobs[-1].id)
    assert (last.position, last.eta_seconds) == (50, pytest.approx(51, rel=0.02))


async def test_a_quota_counts_only_the_owners_waiting_jobs(desk):
    quota = Quota(max_waiting=1)
    await desk.submit(quota=quota)
    await desk.submit(2, quota=quota, owner="another")
    with pytest.raises(TooMany) as refusal:
        await desk.submit(quota=quota)
    assert refusal.value.code == "quota_exceeded"
    await desk.claim()
    await desk.submit(quota=quota)


async def test_a_full_redis_refuses_new_jobs_and_finishes_the_rest(desk):
    job = await desk.submit(receiver="host")
    desk.redis.config_set("maxmemory", 1)
    try:
        with pytest.raises(Unavailable) as refusal:
            await desk.submit()
        claimed = await desk.claim()
        assert await desk.leases.renew([progress(claimed)]) == [Standing.HELD]
        assert await desk.keep(claimed)
        assert await desk.succeed(claimed)
        assert (await Outbox(desk.database).take([], limit=1, room=9, per_receiver=1, lease_seconds=1))[0]
        assert (await desk.queue.get(job.id)).status is Status.SUCCEEDED
        assert (await desk.queue.page("owner", None, None, 5))[0]
        await desk.queue.erase(job.id)
    finally:
        desk.redis.config_set("maxmemory", 0)
    assert refusal.value.code == "redis_full"


async def test_a_key_can_be_revoked_while_redis_is_full(desk):
    keyring = Keyring(desk.database)
    secret = await keyring.create("greedy", Quota())
    desk.redis.config_set("maxmemory", 1)
    try:
        await keyring.revoke(await keyring.identify(secret))
    finally:
        desk.redis.config_set("maxmemory", 0)
    assert (await keyring.identify(secret)).revoked


async def test_a_receiver_that_is_full_does_not_hold_up_the_others(desk):
    for receiver in ["slow"] * 5 + ["quick"]:
        await desk.queue.cancel((await desk.submit(receiver=receiver)).id)
    take = partial(Outbox(desk.database).take, room=100, per_receiver=2, lease_seconds=60)
    sending, _ = await take([], limit=2)
    taken, _ = await take(sending, limit=5)
    assert [owed.receiver for owed in sending + taken] == ["slow", "slow", "quick"]


@pytest.mark.parametrize("seed", range(3))
async def test_any_history_keeps_the_books_straight_and_leaves_nothing_behind(desk, seed):
    chance, ids, claims, endings = random.Random(seed), [], [], {}
    acts = [
        desk.succeed,
        desk.keep,
        desk.lapse,
        desk.leases.release,
        lambda job: desk.leases.fail(job, Failure(message="", code="")),
        lambda job: desk.leases.crash(job, begun=True),
        lambda job: desk.leases.renew([progress(job, cost_left=job.cost)]),
        lambda job: desk.queue.cancel(chance.choice(ids)),
    ]
    for _ in range(200):
        if (roll := chance.random()) < 0.25:
            more = {"priority": chance.choice(list(Priority)), "receiver": chance.choice([None, "host"])}
            ids.append((await desk.submit(chance.uniform(0.1, 9), deadline_seconds=999, **more)).id)
        elif roll < 0.5:
            claims += filter(None, [await desk.claim(empty=chance.random() < 0.7)])
        elif claims:
            await chance.choice(acts)(chance.choice(claims[-6:]))  # stale claims too

        jobs, load = await desk.queue.get_many(ids), await desk.load()
        for job in jobs:
            if job.status.ended or job.id in endings:
                assert endings.setdefault(job.id, (job.status, job.finished)) == (job.status, job.finished)
        queued = [job for job in jobs if job.status is Status.QUEUED]
        assert sorted(job.position for job in queued) == list(range(load.queued))
        assert load.running == len(jobs) - len(queued) - len(endings) == desk.redis.zcard(Key.LEASES())
        assert load.backlog_seconds == pytest.approx(sum(job.cost for job in jobs if not job.status.ended))

    assert {status for status, _ in endings.values()} == {Status.SUCCEEDED, Status.FAILED, Status.CANCELED}
    for job_id in ids:
        await desk.queue.cancel(job_id)
        await desk.queue.erase(job_id)
    kinds = {key.decode().replace(":2:", ":").split(":")[1] for key in desk.redis.scan_iter()}
    assert kinds <= {"installation", "load", "totals", "queues", "claim", "usage", "usage_owners"}


async def test_a_request_that_was_under_way_when_its_key_was_revoked_adds_no_job(desk):
    keyring = Keyring(desk.database)
    key = await keyring.revoke(await keyring.identify(await keyring.create("gone", Quota())))
    with pytest.raises(KeyRevoked):
        await desk.submit(owner=key.id)


async def test_an_owners_webhook_is_taken_at_once_although_anothers_burst_is_due_first(desk):
    for number, owner in enumerate(["burst"] * 20 + ["other"]):
        await desk.queue.cancel((await desk.submit(owner=owner, receiver=f"host{number}")).id)
    taken, more = await Outbox(desk.database).take([], limit=16, room=999, per_receiver=64, lease_seconds=60)
    assert (taken[-1].subject.owner, more) == ("other", True)


async def test_the_time_of_a_worker_that_dies_after_its_upload_is_counted(desk):
    await desk.submit()
    job = await desk.claim()
    await desk.keep(job, gpu_seconds=2)
    await desk.lapse(job)
    await desk.succeed(await desk.claim(), gpu_seconds=0.5)
    assert (await desk.queue.get(job.id)).gpu_seconds == 2.5


@pytest.mark.parametrize("ending", ["killed", "stopped", "canceled"])
async def test_an_attempt_that_was_lost_is_billed_only_for_what_it_kept(desk, ending):
    await desk.submit(outputs=2)
    job = await desk.claim()
    await desk.keep(job, gpu_seconds=2)
    await desk.leases.renew([Progress(job.id, job.token, True, 1, 1, 0, gpu_seconds=5)])
    if ending == "killed":
        await desk.lapse(job)
    elif ending == "canceled":
        await desk.queue.cancel(job.id)
    await desk.leases.release(job, gpu_seconds=6)
    totals = await desk.fleet.totals(job.model)
    billed = 6 if ending == "canceled" else 2
    assert (await desk.queue.get(job.id)).gpu_seconds == billed
    assert (totals["gpu_seconds"], totals.get("lost_gpu_seconds", 0)) == (6, 6 - billed)
