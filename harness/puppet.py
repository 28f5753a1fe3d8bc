"""A real API for a model that speaks or writes, whose worker is the test itself, one move at a time."""

import hashlib
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal

import uvloop
from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, Field

from harness.cluster import Cluster
from harness.commands import ROOT, connect, running
from harness.waiting import until
from inkmill.api.models import Models
from inkmill.api.process import serve
from inkmill.infra.queue.job import Failure, Output, Priority, Run
from inkmill.infra.queue.leases import Leases
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.infra.store import open_store
from inkmill.infra.store.layout import output_key
from inkmill.pipeline.family import Link, Plan
from inkmill.pipeline.validation import validate
from inkmill.worker.live import LiveAudio, showing_text

RUN = Run(revision=None, device="cpu", precision="fp32", gpu_seconds=0, largest_batch=1)


class Script(BaseModel, extra="forbid"):
    prompt: str = Field(json_schema_extra={"format": "textarea"})
    voice: Literal["low", "high"] = "low"
    sample: str | None = Field(None, json_schema_extra={"format": "uri", "contentMediaType": "audio/*"})
    output_format: Literal["wav", "pcm"] = "wav"
    output: Literal["audio", "text"] = "audio"


class Narrator:
    family, description, input_type = "puppet", "It says what a test makes it say.", Script

    def features(self):
        return {}

    def parse(self, request):
        return validate(Script, request, under="input")

    def links(self, script):
        return [Link("sample", script.sample)] if script.sample else []

    def plan(self, script, attachments):
        labels = {"sample": attachments[0].label} if attachments else {}
        return Plan(script.model_dump() | labels, [], 1, 1, 1)


class Claim:
    """Claims the next job as a worker would. The test then calls its methods to move the job along."""

    def __init__(self, portal, leases, store):
        self._portal, self._leases, self._store = portal, leases, store
        self.job = until(lambda: portal.call(partial(leases.claim, list(Priority), empty=True)))
        self._audio = LiveAudio(leases, self.job, "audio/wav")
        self._stack = ExitStack()
        self.text = ""  # set it to write
        self._stack.enter_context(
            portal.wrap_async_context_manager(showing_text(leases, self.job, lambda: self.text))
        )

    def play(self, chunk):
        self._portal.call(self._audio.add, chunk)

    def succeed(self, data, content_type="audio/wav", **details):
        self._stack.close()
        key = output_key(self.job.id, self.job.token, 0, "wav" if content_type == "audio/wav" else "txt")
        self._store.put(key, data, content_type)
        facts = {"width": 0, "height": 0, "seed": 0, "bytes": len(data), "details": details}
        output = Output(
            index=0, key=key, content_type=content_type, sha256=hashlib.sha256(data).hexdigest(), **facts
        )
        self._portal.call(self._leases.keep, self.job, output, RUN)
        self._portal.call(partial(self._leases.succeed, self.job, RUN, gpu_seconds=0, cost=0))

    def answer(self, text):
        self.text = text
        self.succeed(text.encode(), "text/plain; charset=utf-8", text=text, finish_reason="stop")

    def fail(self, message):
        self._stack.close()
        failure = Failure(message=message, type="invalid_request_error", code="refused")
        self._portal.call(self._leases.fail, self.job, failure)

    def give_back(self):
        self._stack.close()
        self._portal.call(self._leases.release, self.job)

    def crash(self):
        self._stack.close()
        self._portal.call(partial(self._leases.crash, self.job, begun=True))


@contextmanager
def puppet_service(folder):
    """Yield a Cluster with a running API and no worker. Its `claim()` returns a Claim."""
    with Cluster(folder) as cluster, start_blocking_portal() as portal:
        environment = cluster.environment() | {"PYTHONPATH": str(ROOT)}
        with running([sys.executable, "-m", __name__], environment, folder / "api.log") as api:
            connect(cluster.port, api).close()
            database = Database(cluster.redis.url)
            store = open_store(Settings(store=str(cluster.settings["store"])))
            cluster.claim = partial(Claim, portal, Leases(database, "puppet", "narrator", 600), store)
            yield cluster
            portal.call(database.close)
            portal.call(portal.stop, True)


if __name__ == "__main__":
    settings = Settings()
    models = Models({"narrator": Narrator()})
    uvloop.run(serve(models, Database(settings.redis_url.get_secret_value()), settings))
