"""What the client does, with no I/O, so that the sync and async clients share all of it.

A flow is a generator. It yields a request and is sent the outcome, or yields the seconds to pause for.
"""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypedDict, TypeVar
from urllib.parse import quote

import httpx

from inkmill.client import files
from inkmill.client.errors import APIError, InkmillError, JobFailed, Unreachable, WaitTimeout
from inkmill.client.records import Job, Json, Model, Output, Page, Plan, Priority, Status, build
from inkmill.client.retries import Retries
from inkmill.client.schema import read_fields

DEFAULT_URL = "http://127.0.0.1:8000"
_HOLD_SECONDS = 25  # under the 30 s at which the strictest routers cut a silent request

Result = TypeVar("Result")
Outcome = httpx.Response | httpx.RequestError | None
Flow = Generator[httpx.Request | float, Outcome, Result]
Input = str | Mapping[str, object]


class Options(TypedDict, total=False):
    """All of a request but its input."""

    model: str | None
    priority: Priority | None
    webhook: str | None
    deadline_seconds: float | None
    metadata: Mapping[str, object] | None


@dataclass(frozen=True)
class Done(Generic[Result]):
    result: Result


def advance(flow: Flow[Result], outcome: Outcome) -> httpx.Request | float | Done[Result]:
    try:
        return flow.send(outcome)
    except StopIteration as stop:
        return Done(stop.value)


class Flows:
    def __init__(self, url: str | None, api_key: str | None, timeout_seconds: float, retry_seconds: float):
        self.url = _base_url((url or os.environ.get("INKMILL_URL") or DEFAULT_URL).strip())
        self.retry_seconds = retry_seconds
        self._timeout_seconds = timeout_seconds
        self._models: list[Model] = []
        key = (os.environ.get("INKMILL_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise InkmillError("The API key holds characters that no key has. Copy it again.")
        self._headers = {"authorization": f"Bearer {key}"} if key else {}

    def submit(self, input: Input, options: Options, idempotency_key: str | None) -> Flow[Job]:
        body = yield from self._body(input, options)
        # With a key, a request whose answer was lost can be sent again and still make one job.
        headers = {"idempotency-key": idempotency_key or uuid.uuid4().hex}
        request = self._request("POST", "/v1/jobs", body=body, headers=headers)
        return Job.parse((yield from self._json(request)))

    def check(self, input: Input, options: Options) -> Flow[Plan]:
        body = yield from self._body(input, options)
        return build(Plan, (yield from self._json(self._request("POST", "/v1/jobs/check", body=body))))

    def generate(self, input: Input, options: Options, timeout_seconds: float | None) -> Flow[Job]:
        job = yield from self.submit(input, options, None)
        job = yield from self.wait(job, timeout_seconds)
        if job.status != "succeeded":
            raise JobFailed(job)
        return job

    def get(self, job: Job | str, hold_seconds: float = 0) -> Flow[Job]:
        query = {"wait": f"{hold_seconds:.3f}" if hold_seconds > 0 else None}
        request = self._request("GET", _path(job), query=query, hold_seconds=hold_seconds)
        return Job.parse((yield from self._json(request)))

    def wait(self, job: Job | str, timeout_seconds: float | None) -> Flow[Job]:
        deadline = time.monotonic() + (float("inf") if timeout_seconds is None else timeout_seconds)
        while isinstance(job, str) or not job.ended:
            job = yield from self.get(job, min(_HOLD_SECONDS, deadline - time.monotonic()))
            if not job.ended and time.monotonic() >= deadline:
                raise WaitTimeout(job)
        return job

    def cancel(self, job: Job | str) -> Flow[Job]:
        return Job.parse((yield from self._json(self._request("POST", f"{_path(job)}/cancel"))))

    def delete(self, job: Job | str) -> Flow[None]:
        yield from self._send(self._request("DELETE", _path(job)))

    def jobs(self, status: Status | None, limit: int | None, cursor: str | None) -> Flow[Page]:
        query = {"status": status, "limit": limit, "cursor": cursor}
        page = yield from self._json(self._request("GET", "/v1/jobs", query=query))
        return Page([Job.parse(job) for job in page["data"]], page["next"])

    def models(self) -> Flow[list[Model]]:
        listing = yield from self._json(self._request("GET", "/v1/models"))
        self._models = [build(Model, model) for model in listing["data"]]
        return self._models

    def model(self, name: str | None) -> Flow[Model]:
        known = self._models if name in (None, *(model.id for model in self._models)) else []
        known = known or (yield from self.models())
        for model in known:
            if model.id == name or (name is None and model.default):
                return model
        fault = "No model was named" if name is None else f"There is no model {json.dumps(name)}"
        names = ", ".join(model.id for model in known)
        raise APIError(f"{fault}. The service has: {names}.", 400, "model_not_found", "model")

    def fleet(self) -> Flow[Json]:
        return (yield from self._json(self._request("GET", "/v1/fleet")))

    def download(self, output: Output) -> Flow[bytes]:
        try:
            data = yield from self._fetch(output)
        except APIError:  # the link has expired, most likely, and a fresh read signs a new one
            job = yield from self.get(output.job_id)
            if output.index >= len(job.output):
                raise
            data = yield from self._fetch(job.output[output.index])
        if hashlib.sha256(data).hexdigest() != output.sha256:
            raise Unreachable(
                f"Output {output.index} of job {output.job_id} arrived with the wrong checksum."
            )
        return data

    def save(self, job: Job | str, target: str | os.PathLike[str]) -> Flow[list[Path]]:
        if files.is_url(target):
            raise InkmillError(f"The target is {os.fspath(target)!r}, but should be a path on this machine.")
        job = yield from self.wait(job, None)
        if job.status != "succeeded":
            raise JobFailed(job)
        paths = files.destinations(job, target)
        for output, path in zip(job.output, paths, strict=True):
            files.write_whole(path, (yield from self.download(output)))
        return paths

    def events_request(self, job: Job | str, previews: bool) -> httpx.Request:
        query = {"previews": json.dumps(previews)}
        return self._request("GET", f"{_path(job)}/events", query=query, hold_seconds=_HOLD_SECONDS)

    def _body(self, input: Input, options: Options) -> Flow[Json]:
        values: Json = {"prompt": input} if isinstance(input, str) else dict(input)
        # Only the model's declaration can tell a file's name from a prompt that happens to be one.
        for name, value in values.items():
            items = list(value) if isinstance(value, list | tuple) else [value]
            if not any(files.is_file(item) for item in items):
                continue
            field = read_fields((yield from self.model(options.get("model"))).input_schema).get(name)
            if field and field.is_file:
                items = [
                    Path(item) if isinstance(item, str) and files.is_file(item) else item for item in items
                ]
                values[name] = items if field.is_list or isinstance(value, list | tuple) else items[0]
        given = {name: value for name, value in options.items() if value is not None}
        return {"input": files.to_json(values), **given}

    def _fetch(self, output: Output) -> Flow[bytes]:
        if output.url is None:
            raise APIError(f"The outputs of job {output.job_id} have expired.", 404, "output_expired")
        # With no key: the link is signed, and may lead to another host.
        timeout = httpx.Timeout(self._timeout_seconds).as_dict()
        request = httpx.Request("GET", output.url, extensions={"timeout": timeout})
        return (yield from self._send(request)).content

    def _request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str | int | None] | None = None,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
        hold_seconds: float = 0,
    ) -> httpx.Request:
        timeout = httpx.Timeout(self._timeout_seconds + max(hold_seconds, 0), connect=10, pool=None)
        return httpx.Request(
            method,
            self.url + path,
            params={name: value for name, value in (query or {}).items() if value is not None},
            content=None if body is None else json.dumps(body),
            headers={"content-type": "application/json", **self._headers, **(headers or {})},
            extensions={"timeout": timeout.as_dict()},
        )

    def _json(self, request: httpx.Request) -> Flow[Json]:
        response = yield from self._send(request)
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise Unreachable(f"{self.url} did not answer with JSON. Is it an inkmill service?") from None

    def _send(self, request: httpx.Request) -> Flow[httpx.Response]:
        retries = Retries(self.retry_seconds)
        while True:
            outcome = yield request
            assert outcome is not None
            if isinstance(outcome, httpx.Response) and outcome.is_success:
                return outcome
            yield retries.pause_after(outcome)


def _base_url(address: str) -> str:
    url = address if "://" in address else f"http://{address}"
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return url.rstrip("/").removesuffix("/v1")
    raise InkmillError(f"The service's address is {address!r}, but should be like {DEFAULT_URL}.")


def _path(job: Job | str) -> str:
    return f"/v1/jobs/{quote(job if isinstance(job, str) else job.id, safe='') or '-'}"
