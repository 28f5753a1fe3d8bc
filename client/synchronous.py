"""The blocking client."""

import os
import time
from collections.abc import Generator
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Self, Unpack

import httpx

from inkmill.client.accounts import Limits
from inkmill.client.errors import APIError
from inkmill.client.events import EventReader
from inkmill.client.flows import Filters, Flows, Input, Options
from inkmill.client.records import (
    ApiKey,
    Event,
    File,
    Group,
    Job,
    Json,
    Model,
    Output,
    Page,
    Plan,
    Usage,
)
from inkmill.client.retries import Retries
from inkmill.client.transport import Done, Flow, Outcome, Result, advance


class Client:
    """A connection to a service. `url` and `api_key` default to INKMILL_URL and INKMILL_API_KEY.

    A request that meets a temporary fault (the network, a quota, a 5xx) is retried for `retry_seconds`.
    Wherever a method takes a job, it also takes its id. The options of `generate`, `submit` and `check` are
    `model`, `priority`, `webhook`, `deadline_seconds`, `metadata`, `group` and `destination`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout_seconds: float = 60,
        retry_seconds: float = 30,
        http: httpx.Client | None = None,
    ) -> None:
        self._flows = Flows(url, api_key, timeout_seconds, retry_seconds)
        self._http = http or httpx.Client(limits=httpx.Limits(max_connections=None))

    def generate(
        self, input: Input, *, timeout_seconds: float | None = None, **options: Unpack[Options]
    ) -> Job:
        """Submit a job, and wait for it to succeed. Raises JobFailed or WaitTimeout."""
        return self._run(self._flows.generate(input, options, timeout_seconds))

    def submit(self, input: Input, *, idempotency_key: str | None = None, **options: Unpack[Options]) -> Job:
        """Queue a job for a prompt, or for a mapping of the model's fields."""
        return self._run(self._flows.submit(input, options, idempotency_key))

    def check(self, input: Input, **options: Unpack[Options]) -> Plan:
        """Validate a request and its files, and return it with its defaults. Nothing is queued."""
        return self._run(self._flows.check(input, options))

    def get(self, job: Job | str) -> Job:
        """Read the job as it stands now."""
        return self._run(self._flows.get(job))

    def wait(self, job: Job | str, *, timeout_seconds: float | None = None) -> Job:
        """Return the job once it has ended, even if it failed. Raises WaitTimeout."""
        return self._run(self._flows.wait(job, timeout_seconds))

    def watch(self, job: Job | str, *, previews: bool = True) -> Generator[Event, None, None]:
        """Yield each Progress, Preview and Text, and last the ended Job. A broken stream is rejoined."""
        request, retries = self._flows.events_request(job, previews), Retries(self._flows.retry_seconds)
        reader = EventReader()
        while True:
            try:
                with closing(self._http.send(request, stream=True)) as response:
                    if response.is_success:
                        reader.rejoin()
                        for chunk in response.iter_bytes():
                            for event in reader.feed(chunk):
                                retries.reset()
                                yield event
                                if isinstance(event, Job):
                                    return
                        raise httpx.ReadError("the stream ended before the job", request=request)
                    response.read()
                pause = retries.pause_after(response)
            except (httpx.RequestError, APIError) as failure:
                pause = retries.pause_after(failure)
            time.sleep(pause)

    def cancel(self, job: Job | str) -> Job:
        """Stop the job. One that has already ended stays as it is."""
        return self._run(self._flows.cancel(job))

    def delete(self, job: Job | str, *, destinations: bool = False) -> None:
        """Erase a job, with its inputs and outputs. `destinations` adds those that still hold its files."""
        self._run(self._flows.delete(job, destinations))

    def download(self, output: Output) -> bytes:
        """Return one output's bytes, checked against its checksum. An expired link is renewed."""
        return self._run(self._flows.download(output))

    def save(self, job: Job | str, target: str | os.PathLike[str]) -> list[Path]:
        """Wait for the job, and write its outputs as `target`, `target-2` and so on, or into a folder.

        Nothing is converted, so another format's extension is refused. The input's `output_format` chooses.
        """
        return self._run(self._flows.save(job, target))

    def jobs(
        self, *, limit: int | None = None, cursor: str | None = None, **filters: Unpack[Filters]
    ) -> Page:
        """List jobs, newest first. The filters are `status`, `group`, `created_after` and `owner`."""
        return self._run(self._flows.jobs(filters, limit, cursor))

    def models(self) -> list[Model]:
        """List the models, with the schemas of their inputs."""
        return self._run(self._flows.models())

    def model(self, name: str | None = None) -> Model:
        """Return the model of that name, or the one that a job gets if it names none."""
        return self._run(self._flows.model(name))

    def fleet(self) -> Json:
        """Return the workers and each model's load."""
        return self._run(self._flows.fleet())

    def retry(self, job: Job | str, *, idempotency_key: str | None = None) -> Job:
        """Queue a new job with an ended one's request, seed and files."""
        return self._run(self._flows.retry(job, idempotency_key))

    def resend_webhook(self, job: Job | str) -> Job:
        """Have an ended job's webhook sent again."""
        return self._run(self._flows.resend_webhook(job))

    def group(self, name: str) -> Group:
        """Count a group's jobs by status."""
        return self._run(self._flows.group(name))

    def wait_for_group(self, name: str, *, timeout_seconds: float | None = None) -> Group:
        """Return the group once all its jobs have ended, or as it stands when the time is up."""
        return self._run(self._flows.wait_for_group(name, timeout_seconds))

    def close_group(self, name: str, *, webhook: str | None = None) -> Group:
        """Let no more jobs join. `webhook` gets one `group.ended` when all have ended."""
        return self._run(self._flows.close_group(name, webhook))

    def cancel_group(self, name: str) -> Group:
        """Cancel the group's unfinished jobs. It stays open."""
        return self._run(self._flows.cancel_group(name))

    def delete_group(self, name: str, *, destinations: bool = False) -> None:
        """Erase the group, and each of its jobs as `delete` does."""
        self._run(self._flows.delete_group(name, destinations))

    def upload(self, file: object) -> File:
        """Send a path, bytes, an open file or a PIL image once, to use it in many jobs."""
        return self._run(self._flows.upload(file))

    def delete_file(self, file: File | str) -> None:
        """Erase an upload. Jobs that were submitted with it keep their own copies."""
        self._run(self._flows.delete_file(file))

    def usage(
        self, first: date | str | None = None, last: date | str | None = None, *, owner: str | None = None
    ) -> list[Usage]:
        """Return usage by UTC day, key and model, by default for this month. An operator sees every key's."""
        return self._run(self._flows.usage(first, last, owner))

    def me(self) -> ApiKey:
        """Return the key in use, with its limits."""
        return self._run(self._flows.me())

    def keys(self) -> list[ApiKey]:
        """List every key. This and the other methods for keys need an operator's rights."""
        return self._run(self._flows.keys())

    def create_key(self, label: str, *, operator: bool = False, **limits: Unpack[Limits]) -> ApiKey:
        """Make a key, whose secret is the result's `key`. It is not retried, which could make a second."""
        return self._run(self._flows.create_key(label, operator, limits))

    def change_key(self, key: ApiKey | str, *, label: str | None = None, **limits: Unpack[Limits]) -> ApiKey:
        """Change a key's label or limits. A limit that is left out stays, and 0 lifts one."""
        return self._run(self._flows.change_key(key, label, limits))

    def rotate_key(self, key: ApiKey | str) -> ApiKey:
        """Give a key a new secret, and keep its id, jobs and usage. It is not retried."""
        return self._run(self._flows.rotate_key(key))

    def revoke_key(self, key: ApiKey | str, *, erase: bool = False) -> None:
        """Refuse a key from now on. With `erase`, also erase all its jobs and files."""
        self._run(self._flows.revoke_key(key, erase))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, flow: Flow[Result]) -> Result:
        outcome: Outcome = None
        while not isinstance(step := advance(flow, outcome), Done):
            outcome = None
            if isinstance(step, httpx.Request):
                try:
                    outcome = self._http.send(step)
                except httpx.RequestError as failure:
                    outcome = failure
            else:
                time.sleep(step)
        return step.result
