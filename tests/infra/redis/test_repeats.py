"""Every script is safe to send twice, as happens when its reply is lost."""

import asyncio
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from harness.proxy import LossyProxy
from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.accounts.usage import read_usage
from inkmill.infra.errors import Unavailable
from inkmill.infra.queue.groups import Groups
from inkmill.infra.queue.job import Delivery, Order, Priority, Source, new_id
from inkmill.infra.queue.jobs import Admission
from inkmill.infra.queue.leases import Leases, Progress
from inkmill.infra.queue.outbox import Outbox
from inkmill.infra.queue.quota import Quota
from inkmill.infra.settings import Settings
from inkmill.infra.store import open_store
from inkmill.infra.store.destinations import Destinations
from tests.infra.conftest import MODEL, Desk

pytestmark = pytest.mark.anyio


@pytest.fixture
async def lossy(redis_server):
    proxy = LossyProxy(redis_server.port)
    desk = Desk(SimpleNamespace(client=redis_server.client, url=proxy.url))
    desk.proxy = proxy
    await desk.database.open()
    yield desk
    await desk.database.close()
    proxy.close()


async def test_a_jobs_whole_life_counts_once_though_every_reply_is_lost(lossy):
    lossy.proxy.lose_each_once()
    keyring = Keyring(lossy.database)
    secret = await keyring.rotate(await keyring.identify(await keyring.create("a", Quota())))
    assert await keyring.identify(secret)
    assert await lossy.database.take_chore("sweep", 60)
    await lossy.queue.admit(Admission("job", "owner", MODEL, "", Quota(per_minute=1)))

    parent = await lossy.submit(receiver="host", group="lot", quota=Quota(max_waiting=1))
    order = Order(input={}, outputs=1, steps=1, sources=[Source(label="", parent=parent.id)])
    child = await lossy.queue.submit(Admission(new_id("a", None), "a", MODEL, "", Quota()), order, cost=0)
    await lossy.submit(priority=Priority.LOW)
    job = await lossy.claim()
    assert (job.id, job.attempts, (await lossy.load()).running) == (parent.id, 1, 1)
    await lossy.leases.renew([Progress(job.id, job.token, True, 1, 1, 0, gpu_seconds=2)])
    assert await lossy.keep(job)
    assert await lossy.succeed(job, gpu_seconds=3)

    assert await lossy.queue.take_ended_parents() == [parent.id]
    child = await lossy.queue.supply(child, parent.id, {0: 2**63 - 1})
    assert child.parent_seeds == {0: 2**63 - 1}
    await lossy.queue.unblock(child, order, 5)
    assert (await lossy.load()).queued == 2

    groups = Groups(lossy.database)
    group = await groups.close(await groups.get("owner", "lot"), "https://shop.invalid", "group-host")
    outbox = Outbox(lossy.database)
    owed, _ = await outbox.take([], limit=9, room=99, per_receiver=9, lease_seconds=600)
    for each in owed:
        await outbox.record(each, Delivery(attempts=1), 600)
    today = datetime.now(UTC).date()
    [usage] = await read_usage(lossy.database, None, today, today)
    totals = await lossy.fleet.totals(MODEL)
    assert (len(owed), group.counts["succeeded"], usage.jobs, usage.gpu_seconds) == (2, 1, 1, 3)
    assert (totals["submitted"], totals["finished"], totals["webhooks:pending"]) == (3, 1, 1)
    assert lossy.proxy.lost > 15


async def test_a_claim_that_never_had_a_reply_is_found_by_the_next(lossy):
    assert await lossy.claim() is None
    first = await lossy.submit()
    await lossy.submit()
    lossy.proxy.loses = lambda request: b"EVALSHA" in request
    with pytest.raises(Unavailable):
        await lossy.claim()
    lossy.proxy.loses = lambda request: False
    assert lossy.leases.claim_in_doubt
    job = await lossy.leases.claim([], empty=True)
    assert (job.id, job.attempts, (await lossy.load()).running) == (first.id, 1, 1)


@pytest.mark.parametrize("kind", ["folder", "s3"])
async def test_a_worker_that_stalls_just_before_its_move_cannot_overwrite_a_destination(
    desk, kind, tmp_path, s3, monkeypatch
):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    place = f"s3://{s3.bucket}/{tmp_path.name}" if kind == "s3" else str(tmp_path)
    store, stalling_store = (open_store(Settings(store=place)) for _ in range(2))
    leases = Leases(desk.database, "worker", MODEL, 600)

    async def made(content):
        order = Order(input={}, outputs=1, steps=1, destination="a.png")
        await desk.queue.submit(Admission(new_id("a", None), "a", MODEL, "", Quota()), order, cost=1)
        job = await leases.claim(list(Priority), empty=True)
        store.put(job.token, content, "image/png")
        await desk.keep(job)
        return job, (await desk.queue.get(job.id)).outputs

    async def meanwhile():
        assert (await desk.queue.cancel(stale.id)).status == "running", "it is too late to cancel"
        assert await Destinations(desk.database, store, desk.queue).place(*await made(b"fresh"))

    def stall_then_move(source, target):
        asyncio.run_coroutine_threadsafe(meanwhile(), loop).result()
        return store.move(source, target)

    loop = asyncio.get_running_loop()
    stalling_store.move = stall_then_move
    canceled = await made(b"canceled")
    await desk.queue.cancel(canceled[0].id)
    assert not await Destinations(desk.database, store, desk.queue).place(*canceled)
    assert store.get("destinations/a/a.png") is None
    stale, outputs = await made(b"stale")
    with pytest.raises(Unavailable):  # Its copy is gone, so its worker asks again, and learns that it lost.
        await Destinations(desk.database, stalling_store, desk.queue).place(stale, outputs)
    assert store.get("destinations/a/a.png") == b"fresh"
    assert await Destinations(desk.database, store, desk.queue).place(stale, outputs)
    assert store.get("destinations/a/a.png") == b"fresh"
    assert list(store.scan("outputs/")) == []
