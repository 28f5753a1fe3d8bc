import secrets
from contextlib import asynccontextmanager

import pytest

from inkmill.infra.queue.fleet import Fleet, WorkerReport
from inkmill.infra.queue.job import Order, Output, Priority, Run, new_id
from inkmill.infra.queue.jobs import Admission, JobQueue
from inkmill.infra.queue.leases import Leases
from inkmill.infra.queue.quota import Quota
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.settings import Settings

MODEL = "acme/model 1"
RUN = Run(revision=None, device="cpu", precision="fp32", gpu_seconds=1, largest_batch=1)


class Desk:
    """Calls the API's and the workers' sides of the queue directly, with no process in between."""

    def __init__(self, server):
        self.redis = server.client
        self.database = Database(server.url)
        self.settings = Settings(lease_seconds=600)
        self.queue = JobQueue(self.database, self.settings)
        self.fleet = Fleet(self.database, self.settings)
        self.leases = Leases(self.database, "worker_a", MODEL, self.settings.lease_seconds)

    async def submit(self, cost=1.0, owner="owner", quota=None, outputs=1, group=None, model=MODEL, **more):
        admission = Admission(new_id(owner, None), owner, model, "", quota or Quota(), group)
        order = Order(input={"prompt": "a kite"}, outputs=outputs, steps=4)
        return await self.queue.submit(admission, order, cost=cost, **more)

    async def claim(self, empty=True):
        return await self.leases.claim(list(Priority), empty=empty)

    async def keep(self, job, index=0, gpu_seconds=0):
        shape = {"content_type": "image/png", "width": 1, "height": 1, "seed": 0, "bytes": 1, "sha256": ""}
        return await self.leases.keep(job, Output(index=index, key=job.token, **shape), RUN, gpu_seconds)

    async def succeed(self, job, gpu_seconds=1, cost=1):
        return await self.leases.succeed(job, RUN, gpu_seconds=gpu_seconds, cost=cost)

    async def lapse(self, *jobs):
        """Let the leases end, in a Redis that has been up all along."""
        await self.queue.reap()
        self.redis.hdel(Key.INSTALLATION(), "reap_from")
        self.redis.zadd(Key.LEASES(), {job.id: 0 for job in jobs}, xx=True)
        await self.queue.reap()

    async def add_worker(self, state="idle", native=True, model=MODEL):
        about = {
            "device": "cpu",
            "precision": "fp32",
            "version": "0",
            "host": "here",
            "pid": 1,
            "native": native,
        }
        report = WorkerReport(
            id=f"worker_{secrets.token_hex(4)}", model=model, state=state, jobs=0, uptime_seconds=1, **about
        )
        await self.fleet.report(report)
        return report

    @asynccontextmanager
    async def listening_worker(self):
        """Its leases, and its channel of news."""
        worker = await self.add_worker()
        with self.redis.pubsub() as news:
            news.subscribe(Key.WORKER_NEWS(worker.id))
            assert news.get_message(timeout=30)["type"] == "subscribe"
            yield Leases(self.database, worker.id, MODEL, self.settings.lease_seconds), news

    async def load(self):
        return (await self.fleet.survey([MODEL]))[1][MODEL]


@pytest.fixture
async def desk(redis_server):
    desk = Desk(redis_server)
    await desk.database.open()
    yield desk
    await desk.database.close()
