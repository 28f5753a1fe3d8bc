"""Submits a seeded mix of jobs while breaking things."""

import base64
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
from PIL import Image

from harness.audit import Audit
from harness.ports import free_port
from harness.waiting import until

OUTAGE_SECONDS = 1
_REPLIES_LOST = 30
_SHARE_OF_REPLIES_LOST = 0.3


def mixed_inputs(count, seed):
    """Plain, guided and edit jobs of several sizes, some with several outputs."""
    chance, inputs = random.Random(seed), []
    for number in range(count):
        fields = {"seed": number, "width": chance.choice([32, 64]), "n": chance.choice([1, 1, 2])}
        fields["num_inference_steps"] = chance.randint(2, 4)
        if chance.random() < 0.2:
            fields["true_cfg_scale"] = 2
        if chance.random() < 0.25:
            Image.new("RGB", (64, 64), chance.choice(["red", "green"])).save(file := io.BytesIO(), "png")
            fields |= {"prompt": "make it blue", "images": [base64.b64encode(file.getvalue()).decode()]}
        inputs.append(fields)
    return inputs


def shuffled(faults, seed):
    return random.Random(seed).sample(faults, len(faults))


def insist(request):
    """Repeat a request through outages, as a careful client does."""

    def answered():
        try:
            response = request()
        except httpx.TransportError:
            return None
        return response.status_code != 503 and response

    return until(answered, 180).raise_for_status()


class Chaos:
    """Each fault is a method, which returns once what it broke has been started again."""

    def __init__(self, cluster, workers, seed, store_outage_seconds=2):
        self.cluster = cluster
        self.audit = Audit(cluster)
        self._store_outage_seconds = store_outage_seconds
        self.workers = [cluster.start_worker() for _ in range(workers)]
        self._chance = random.Random(seed)

    def run(self, inputs, faults):
        """Submit a share of `inputs` during each of `faults`. Returns the ended jobs."""
        submissions = []
        with ThreadPoolExecutor(4) as clients:
            for turn, fault in enumerate(faults):
                share = range(len(inputs) * turn // len(faults), len(inputs) * (turn + 1) // len(faults))
                submissions += [clients.submit(self._submit, number, inputs[number]) for number in share]
                getattr(self, fault)()
                self.audit.read_webhooks()
        jobs = []
        for submission in submissions:
            path = f"/v1/jobs/{submission.result()}?wait=300"
            jobs.append(insist(lambda path=path: self.cluster.http.get(path)).json())  # A 404 raises.
            self.audit.read_webhooks()
        with suppress(TimeoutError):  # the audit counts them
            until(lambda: not self.audit.unheard(jobs), 60)
        return jobs

    def kill_worker(self):
        victim = self._busy_worker()
        victim.kill()
        self.workers[self.workers.index(victim)] = self.cluster.start_worker()

    def drain_worker(self):
        self._restart(self._busy_worker())

    def pause_worker(self):
        victim = self._busy_worker()
        victim.pause()
        until(lambda: victim.pid not in [worker["pid"] for worker in self.cluster.fleet()["workers"]])
        time.sleep(OUTAGE_SECONDS)  # Its leases lapse within a heartbeat of its report.
        victim.resume()

    def kill_redis(self):
        self._busy_worker()
        self.cluster.redis.kill()
        time.sleep(OUTAGE_SECONDS)
        self.cluster.redis.start()

    def kill_api(self):
        self._busy_worker()
        self.cluster.api.kill()
        self.cluster.start_api()

    def freeze_store(self):
        self._busy_worker()
        self.cluster.s3.pause()
        try:
            time.sleep(2 * OUTAGE_SECONDS)
        finally:
            self.cluster.s3.resume()

    def kill_store(self):
        self._busy_worker()
        self.cluster.s3.kill()
        time.sleep(self._store_outage_seconds)
        self.cluster.s3.start()

    def lose_replies(self):
        """Processes must reach Redis through `Cluster.use_proxy`."""
        proxy = self.cluster.proxy
        before = proxy.lost
        self._busy_worker()
        proxy.loses = lambda request: b"EVALSHA" in request and random.random() < _SHARE_OF_REPLIES_LOST
        try:
            until(lambda: proxy.lost >= before + _REPLIES_LOST, 120)
        finally:
            proxy.loses = lambda request: False

    def start_strays(self):
        """Start APIs on the wrong database and on the wrong store, with settings that would delete all."""
        cluster = self.cluster
        hasty = dict.fromkeys(("job_retention_seconds", "image_retention_seconds", "sweep_seconds"), 0.1)
        other_database = cluster.settings["redis_url"].removesuffix("0") + "1"
        for mistake in ({"redis_url": other_database}, {"store": f"{cluster.settings['store']}-mistyped"}):
            stray = cluster.run("api", port=free_port(), **hasty, **mistake)
            assert stray.wait(120) == 2, stray.log

    def move_to_sentinel(self):
        self.cluster.use_sentinel()
        self.upgrade_api()
        for worker in list(self.workers):
            self._restart(worker)

    def fail_over(self):
        """Kill the primary after its replicas have missed its last second of writes."""
        self.cluster.redis.until_in_step()
        self._busy_worker()
        self.cluster.redis.cut_replication()
        time.sleep(OUTAGE_SECONDS)
        self.cluster.redis.fail_over()

    def _restart(self, worker):
        worker.terminate()
        self.workers[self.workers.index(worker)] = self.cluster.start_worker()
        assert worker.wait() == 0

    def _submit(self, number, fields):
        more = {"headers": {"Idempotency-Key": f"chaos-{number}"}, "webhook": self.cluster.receiver.url}
        return insist(lambda: self.cluster.post(**fields, **more)).json()["id"]

    def _busy_worker(self):
        """One that holds a job, or any if none does within a moment.

        It spares a worker whose job is in its last attempt. Seeking out busy workers would otherwise hunt one
        job down, and such a job is meant to fail.
        """

        def holders():
            redis = self.cluster.redis.client
            busy = set()
            spared = set()
            for job in redis.zrange("inkmill:2:leases", 0, -1):
                name, attempts, most = redis.hmget(
                    b"inkmill:2:job:" + job, "worker_name", "attempts", "max_attempts"
                )
                pid = int(redis.hget(b"rq:worker:" + (name or b""), "pid") or 0)
                (spared if attempts == most else busy).add(pid)
            candidates[:] = [worker for worker in self.workers if worker.pid not in spared] or self.workers
            return [worker for worker in candidates if worker.pid in busy]

        candidates = []
        try:
            return self._chance.choice(until(holders, 2))
        except TimeoutError:
            return self._chance.choice(candidates)
