"""Many clients wait on one API process, each for its own job, until a worker has made them all."""

import asyncio
import json
import resource
import statistics
import time
from contextlib import AsyncExitStack
from datetime import datetime

import psutil
import uvloop

from benchmarks.fleet.rig import installation, run
from benchmarks.fleet.wire import Wire, connect, request, submit_many
from benchmarks.report import Report
from harness.cluster import QUICK, Cluster

HANDFUL = 8
_HOLD_SECONDS = 25  # longer than the API goes without reading a waiting job again


async def lateness(wire: Wire) -> float | None:
    """Seconds from the job's end to its client's hearing of it. None if it did not succeed."""
    job = json.loads(await wire.answer())
    ended = job["status"] == "succeeded"
    return time.time() - datetime.fromisoformat(job["finished_at"]).timestamp() if ended else None


async def hold(report: Report, cluster: Cluster, key: str, clients: int) -> None:
    api = psutil.Process(cluster.api.pid)
    ids, idle_bytes = await submit_many(cluster, key, clients, {"input": QUICK}), api.memory_info().rss
    async with AsyncExitStack() as stack:
        waits = []
        for job_id in ids:
            wire = await stack.enter_async_context(connect(cluster))
            wire.writer.write(request(key, f"/v1/jobs/{job_id}?wait=600"))
            waits.append(asyncio.create_task(lateness(wire)))
        bystander, connections, polls = await stack.enter_async_context(connect(cluster)), 0, []
        await bystander.ask(request(key, f"/v1/jobs/{ids[0]}"))  # answered once the waits have been read
        end = time.monotonic() + _HOLD_SECONDS
        while (began := time.monotonic()) < end:
            await bystander.ask(request(key, f"/v1/jobs/{ids[0]}"))
            polls.append(1000 * (time.monotonic() - began))
            connections = max(connections, len(cluster.redis.client.client_list()) - 1)  # less our own
            await asyncio.sleep(0.05)
        kib_each = (api.memory_info().rss - idle_bytes) / clients / 1024
        report.add(
            "clients still waiting",
            sum(not wait.done() for wait in waits),
            at_least=clients,
            kib_each=kib_each,
        )
        report.add("the API's connections to Redis", connections, at_most=HANDFUL)
        report.add(
            "another client's poll meanwhile, median ms", statistics.median(polls), worst_ms=max(polls)
        )

        await asyncio.to_thread(cluster.start_worker)
        heard = [1000 * seconds for seconds in await asyncio.gather(*waits) if seconds is not None]
    report.add("clients that heard of their job's success", len(heard), at_least=clients)
    report.add("from a job's end to its client, median ms", statistics.median(heard), worst_ms=max(heard))


def measure(report: Report, clients: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, clients + 256), hard))
    with installation() as cluster:
        uvloop.run(hold(report, cluster, cluster.create_key(), clients))


if __name__ == "__main__":
    run(measure, __doc__, clients=2000)
