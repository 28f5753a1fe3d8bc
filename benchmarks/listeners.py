"""Speech through the queue, with one worker: for one listener, a steady stream of them, and a crowd."""

import asyncio
import hashlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import httpx
import numpy as np
import psutil
import redis

from harness.ports import free_port
from harness.speech_checkpoint import SENTENCE
from harness.waiting import until
from inkmill.cli.up.embedded_redis import EmbeddedRedis
from inkmill.cli.up.processes import Child

FRAMES = 125
SECONDS = 10  # for which they play
JOB = {"prompt": f"{SENTENCE} {SENTENCE} {SENTENCE}", "max_new_tokens": FRAMES + 1}
_BYTES_PER_SECOND = 48_000
_forks = multiprocessing.get_context("fork")
_hearing = _forks.Value("i", 0)  # how many listeners have had their first audio, in all processes


@dataclass
class Heard:
    seed: int
    digest: str
    first_ms: float
    stall_ms: float  # the longest that it would have waited for sound, having played from its first chunk on
    arrivals: list[tuple[float, int]]  # each chunk's time on the monotonic clock, and its size


class Service:
    """`inkmill up` with no worker, more APIs on its Redis, and a worker that can be replaced."""

    def __init__(self, stack: ExitStack, data, apis, model_flags, worker_flags):
        self._stack = stack
        self._flags = [f"--data={data}", "--log-level=warning", *model_flags]
        self._worker_flags = worker_flags
        ports = [free_port() for _ in range(apis)]
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self._up = self._run("up", "--workers=0", f"--port={ports[0]}")
        until(lambda: self._fleet(self.urls[0]), 60)
        self._more_apis = [self._run("api", f"--port={port}") for port in ports[1:]]
        self._redis = stack.enter_context(redis.from_url(EmbeddedRedis(data).url))
        self.start_worker()
        until(lambda: all(map(self._fleet, self.urls)), 60)
        until(lambda: any(each["state"] == "idle" for each in self._fleet(self.urls[0])["workers"]), 300)

    def start_worker(self):
        self.worker = self._run("worker", *self._worker_flags)

    def spent(self):
        """So far: the CPU seconds of each part, those of the worker's other threads, and Redis's calls."""
        redis_pid = self._redis.info("server")["process_id"]
        first_api = [each for each in psutil.Process(self._up.pid).children() if each.pid != redis_pid]
        parts = {
            "worker": [self.worker.pid],
            "redis": [redis_pid],
            "apis": [each.pid for each in (self._up, *first_api, *self._more_apis)],
            "clients": [each.pid for each in multiprocessing.active_children()],
        }
        seconds = Counter()
        for part, pids in parts.items():
            seconds[part] = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
        # With `appendfsync always`, Redis serves nobody while it waits for its disk.
        seconds["redis_with_its_disk"] = self._redis.info("stats").get("eventloop_duration_sum", 0) / 1e6
        threads = psutil.Process(self.worker.pid).threads()
        by_thread = Counter({each.id: each.user_time + each.system_time for each in threads})
        seconds["worker_loop"] = by_thread.pop(self.worker.pid)
        calls = {name: each["calls"] for name, each in self._redis.info("commandstats").items()}
        return seconds, by_thread, Counter(calls)

    def timings(self):
        """The medians of the latest jobs that succeeded."""
        url = f"{self.urls[0]}/v1/jobs?status=succeeded&limit=100"
        jobs = httpx.get(url, timeout=60, verify=False, trust_env=False).raise_for_status().json()["data"]
        names = jobs[0]["timings"] if jobs else ()
        return {name: np.median([job["timings"][name] for job in jobs]) for name in names}

    def _run(self, command, *flags):
        theirs = ("INKMILL_", "REDIS_URL", "PORT")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
        words = [sys.executable, "-m", "inkmill.cli", command, *self._flags, *flags]
        child = Child(words, environment=environment)
        self._stack.callback(child.stop, 5)
        return child

    def _fleet(self, url):
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/v1/fleet", verify=False, trust_env=False).raise_for_status().json()


async def listen(url, seed, at=0.0):
    await asyncio.sleep(max(0, at - time.monotonic()))
    body = {"input": JOB["prompt"], "max_new_tokens": FRAMES + 1, "seed": seed, "response_format": "pcm"}
    arrivals = []
    digest = hashlib.sha256()
    async with httpx.AsyncClient(timeout=300, verify=False, trust_env=False) as http:
        began = time.monotonic()
        async with http.stream("POST", f"{url}/v1/audio/speech", json=body) as reply:
            async for chunk in reply.raise_for_status().aiter_raw():
                if not arrivals:
                    with _hearing.get_lock():
                        _hearing.value += 1
                arrivals.append((time.monotonic(), len(chunk)))
                digest.update(chunk)
    times, sizes = np.array(arrivals).T
    assert sizes.sum() == SECONDS * _BYTES_PER_SECOND, sizes.sum()
    stall = max(times - times[0] - (sizes.cumsum() - sizes) / _BYTES_PER_SECOND)
    return Heard(seed, digest.hexdigest(), 1000 * (times[0] - began), 1000 * stall, arrivals)


def _run_clients(clients):
    """Each is a URL, its seeds, when it starts, and when it stops asking for more."""

    async def client(url, seeds, start, stop):
        heard = []
        for seed in seeds:
            heard.append(await listen(url, seed, start))
            if time.monotonic() > stop:
                break
        return heard

    async def together():
        return await asyncio.gather(*itertools.starmap(client, clients))

    return [heard for each in asyncio.run(together()) for heard in each]


def run_clients(service, plans, meanwhile=lambda: None):
    """Spread them over the APIs, with a process of clients for each."""
    _hearing.value = 0
    count = len(service.urls)
    with ProcessPoolExecutor(count, _forks) as pool:
        shares = [[(url, *plan) for plan in plans[place::count]] for place, url in enumerate(service.urls)]
        results = pool.map(_run_clients, shares)
        meanwhile()
        return [heard for share in results for heard in share]


def alone(report, service):
    for url in service.urls:
        asyncio.run(listen(url, 0))
    heard = [asyncio.run(listen(service.urls[0], seed)) for seed in range(7)]
    report.add("POST to first audio alone, ms", np.median([each.first_ms for each in heard]), at_most=22)
    seconds = np.median([each.first_ms / 1000 + each.arrivals[-1][0] - each.arrivals[0][0] for each in heard])
    report.add("times as fast as it plays, alone", SECONDS / seconds, at_least=15)
    return heard


def steady(report, service, rate, seconds):
    chance = random.Random(0)
    starts = time.monotonic() + 1 + np.cumsum([chance.expovariate(rate) for _ in range(rate * seconds)])
    heard = run_clients(service, [([seed], start, 0) for seed, start in enumerate(starts)])
    firsts = [each.first_ms for each in heard]
    details = {"median_ms": np.median(firsts), "requests": len(heard)}
    report.add(
        f"first audio at {rate} requests a second, p95 ms", np.percentile(firsts, 95), at_most=100, **details
    )
    report.add("streams that fell behind their playing", sum(each.stall_ms > 0 for each in heard), at_most=0)


def crowd(report, service, clients, seconds, heard_alone):
    """Each client asks again as soon as it has its speech. The first quarter of the time is not counted."""

    def take_readings():
        for moment in (counted_from, stop):
            time.sleep(max(0, moment - time.monotonic()))
            readings.append(service.spent())
        timings.update(until(service.timings, 300))

    readings = []
    timings = {}
    start = time.monotonic() + 1
    counted_from = start + seconds / 4
    stop = start + seconds
    # They start over two seconds, since real clients do not move in step.
    plans = [(range(seed, 2**31, clients), start + 2 * seed / clients, stop) for seed in range(clients)]
    heard = run_clients(service, plans, take_readings)
    counted = sum(size for each in heard for at, size in each.arrivals if counted_from <= at < stop)
    report.add(
        f"seconds of speech a second, with {clients} clients",
        counted / _BYTES_PER_SECOND / (0.75 * seconds),
        at_least=700,
        first_audio_p95_ms=np.percentile([each.first_ms for each in heard], 95),
        fell_behind=sum(each.stall_ms > 0 for each in heard),
        requests=len(heard),
        api_and_client_processes_each=len(service.urls),
    )
    _report_costs(report, *readings, stop - counted_from, counted / _BYTES_PER_SECOND / SECONDS)
    report.add("seconds that a job took at the end", timings.pop("total_seconds"), **timings)
    digests = {each.seed: each.digest for each in heard}
    changed = sum(digests[each.seed] != each.digest for each in heard_alone if each.seed in digests)
    report.add("jobs with other bytes in the crowd than alone", changed, at_most=0)
    return digests


def _report_costs(report, before, after, seconds, jobs):
    """The worker's threads share one GIL, so it binds as `worker` nears one core. So does each API's."""
    cpu_seconds, by_thread, calls = (late - early for early, late in zip(before, after, strict=True))
    cpu_seconds["worker_device"] = max(by_thread.values())
    cores = {part: spent / seconds for part, spent in cpu_seconds.items()}
    report.add("cores that the worker used", cores.pop("worker"), **cores)
    # Each chunk is one RPUSH, and each job has another for its place in RQ's list.
    chunks = calls["cmdstat_rpush"] / jobs - 1
    report.add("chunks for each job", chunks, scripts=calls["cmdstat_evalsha"] / jobs)


def killed(report, service, clients, digests):
    def kill():
        nonlocal killed_at
        until(lambda: _hearing.value == clients, 60)
        os.kill(service.worker.pid, signal.SIGKILL)
        killed_at = time.monotonic()
        service.start_worker()

    killed_at = 0.0
    heard = run_clients(service, [([seed], 0, 0) for seed in range(clients)], kill)
    ends = [each.arrivals[-1][0] - killed_at for each in heard]
    report.add(
        "listeners who lost or gained a sample when their worker was killed",
        sum(each.digest != digests[each.seed] for each in heard),
        at_most=0,
        cut_off=sum(end > 1 for end in ends),
        seconds_until_the_last_ended=max(ends),
    )
