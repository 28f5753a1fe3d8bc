"""One installation of inkmill on loopback: Redis, a store, and whichever processes are started."""

import asyncio
import itertools
import os
from pathlib import Path

import httpx

from harness.forks import Fork
from harness.ports import free_port
from harness.proxy import LossyProxy
from harness.receiver import Receiver
from harness.sentinel import ReplicatedRedis
from harness.servers import RedisServer
from harness.waiting import until
from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.queue.quota import Quota
from inkmill.infra.redis.database import Database

QUICK = {"prompt": "a red circle on a white background", "width": 64, "height": 64, "num_inference_steps": 2}


def clean_environment():
    """Return this process's environment without the variables that configure inkmill or AWS."""
    theirs = ("INKMILL_", "AWS_", "REDIS_URL", "PORT")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return kept | {"OMP_NUM_THREADS": "1", "AWS_EC2_METADATA_DISABLED": "true"}


class Cluster:
    """A Redis, a store and a webhook receiver, with methods to start processes and to submit jobs.

    `settings` reach every process that is started afterwards, and None leaves a setting unset. The store is a
    folder, or a prefix in `s3` if that is given.
    """

    key = "operator-test-key"

    def __init__(self, folder, s3=None, **settings):
        self.folder = folder
        self.redis = RedisServer(folder / "redis").start()
        self.receiver = Receiver()
        self.s3 = None
        self.proxy = None
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.client(self.key)
        self.processes = []
        self.api = None
        self._numbers = itertools.count()
        self.settings = {
            "model": "sandbox",
            "device": "cpu",
            "redis_url": self.redis.url,
            "store": folder / "store",
            "data": folder / "data",
            "port": self.port,
            "api_key": self.key,
            "allow_private_hosts": "127.0.0.1",
        } | settings
        if s3:
            self.use_s3(s3)

    def use_s3(self, s3):
        self.s3 = s3
        self.settings["store"] = f"s3://{s3.bucket}/cluster-{self.port}"

    def use_proxy(self):
        """Processes that start from now on reach Redis through a proxy that can lose replies."""
        self.proxy = LossyProxy(self.redis.port)
        self.settings["redis_url"] = self.proxy.url

    def use_sentinel(self, replicas=2):
        """Processes that start from now on find the primary through a Sentinel."""
        self.redis = ReplicatedRedis(self.redis, replicas)
        self.settings["redis_url"] = self.redis.url

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        self.http.close()
        self.receiver.close()
        if self.proxy:
            self.proxy.close()
        self.redis.kill()

    def environment(self, **settings):
        given = (self.settings | settings).items()
        ours = {f"INKMILL_{name.upper()}": str(value) for name, value in given if value is not None}
        return clean_environment() | (self.s3.variables if self.s3 else {}) | ours

    def run(self, *words, release=None, **settings):
        """Start any `inkmill` command, and wait for nothing."""
        log_path = self.folder / f"{words[0]}-{next(self._numbers)}.log"
        self.processes.append(Fork(words, self.environment(**settings), log_path, release))
        return self.processes[-1]

    def start_api(self, **settings):
        self.api = self.until_logged(self.run("api", **settings), "Listening")
        return self.api

    def start_worker(self, **settings):
        """Start a worker, and wait until it takes jobs. An API must have been started first."""
        return self.until_logged(self.run("worker", **settings), "Ready")

    def client(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=False)

    def create_key(self, label="test", **quota):
        async def create():
            database = Database(self.redis.url)
            try:
                return await Keyring(database).create(label, Quota(**quota))
            finally:
                await database.close()

        return asyncio.run(create())

    def cancel(self, *jobs):
        for job in jobs:
            self.http.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()

    def post(self, http=None, headers=None, **fields):
        """POST a quick job. Each field goes to the request or to its `input`, and None leaves it out."""
        around = ("model", "webhook", "priority", "deadline_seconds", "metadata", "group", "destination")
        body = {name: fields.pop(name) for name in around if name in fields}
        body["input"] = {name: value for name, value in (QUICK | fields).items() if value is not None}
        return (http or self.http).post("/v1/jobs", json=body, headers=headers)

    def submit(self, **fields):
        response = self.post(**fields)
        assert response.status_code == 202, response.text
        return response.json()

    def get(self, job, **parameters):
        """Takes a job or its id, as do the methods below."""
        response = self.http.get(f"/v1/jobs/{job if isinstance(job, str) else job['id']}", params=parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def finish(self, job, status="succeeded", seconds=90):
        job = self.get(job, wait=seconds)
        assert job["status"] == status, job
        return job

    def until_step(self, job, step=1):
        return until(lambda: (seen := self.get(job))["progress"]["step"] >= step and seen)

    def download(self, job, index=0):
        with self.client(None) as stranger:
            return stranger.get(self.get(job)["output"][index]["url"]).raise_for_status().content

    def read(self, output):
        """What the store holds at an output's `key`."""
        if self.s3:
            return self.s3.client.get_object(Bucket=self.s3.bucket, Key=output["key"])["Body"].read()
        return Path(self.settings["store"], output["key"]).read_bytes()

    def fleet(self):
        return self.http.get("/v1/fleet").raise_for_status().json()

    def stored(self, containing="job_"):
        """Keys in the store, relative to its root."""
        if self.s3:
            prefix = self.settings["store"].rpartition("/")[2] + "/"
            pages = self.s3.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.s3.bucket, Prefix=prefix
            )
            keys = [each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", [])]
        else:
            root = Path(self.settings["store"])
            keys = [os.path.relpath(Path(at, name), root) for at, _, names in os.walk(root) for name in names]
        return sorted(key for key in keys if containing in key)

    def until_logged(self, process, message):
        until(lambda: process.events(message) or process.exit_code is not None, 180, process.log_path)
        assert process.events(message), process.log
        return process
