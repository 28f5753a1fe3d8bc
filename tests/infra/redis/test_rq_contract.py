"""Our scripts write RQ's data themselves. These tests read it back with RQ."""

import asyncio
import subprocess
import sys

import pytest
from rq import Queue, Worker
from rq.serializers import JSONSerializer

from inkmill.infra.queue.job import Failure, Status
from tests.infra.conftest import MODEL

pytestmark = pytest.mark.anyio


async def one_of_each(desk):
    finished, failed, started, canceled, queued = [await desk.submit() for _ in range(5)]
    await desk.succeed(await desk.claim())
    await desk.leases.fail(await desk.claim(), Failure(message="", code=""))
    await desk.claim()
    await desk.queue.cancel(canceled.id)
    return {
        "finished": finished,
        "failed": failed,
        "started": started,
        "canceled": canceled,
        "queued": queued,
    }


async def test_rq_finds_each_job_where_its_status_says(desk):
    jobs = await one_of_each(desk)
    [queue] = Queue.all(desk.redis, serializer=JSONSerializer)
    assert queue.name == f"{MODEL}:normal"
    for status, job in jobs.items():
        holder = queue if status == "queued" else getattr(queue, f"{status}_job_registry")
        assert holder.get_job_ids() == [job.id]
        theirs = queue.fetch_job(job.id)
        assert theirs.get_status() == status
        assert theirs.description == MODEL
        assert theirs.enqueued_at.timestamp() == pytest.approx(job.created, abs=5)
        assert (theirs.ended_at is None) == (status in ("queued", "started"))


async def test_rq_lists_a_worker_until_it_leaves(desk):
    report = await desk.add_worker("busy")
    [worker] = Worker.all(desk.redis, serializer=JSONSerializer)
    assert (worker.name, worker.get_state(), len(worker.queues)) == (report.id, "busy", 3)
    await desk.fleet.leave(report.id, MODEL)
    assert not desk.redis.keys("*worker*")


async def test_rq_info_tells_the_truth_and_its_clean_up_harms_nothing(desk, redis_server):
    jobs = await one_of_each(desk)
    await desk.add_worker("busy")
    command = [sys.executable, "-m", "rq.cli", "info", "--url", redis_server.url]
    shown = await asyncio.to_thread(subprocess.check_output, command, text=True)
    assert "1 executing, 1 finished, 1 failed" in shown
    assert "1 workers" in shown
    assert (await desk.queue.get(jobs["started"].id)).status is Status.RUNNING
