"""What the client does with jobs, groups and files. `transport.py` explains what a flow is."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal, TypedDict, Unpack

import httpx

from inkmill.client import files
from inkmill.client.accounts import AccountFlows
from inkmill.client.errors import APIError, InkmillError, JobFailed, Unreachable, WaitTimeout
from inkmill.client.records import (
    File,
    Group,
    Job,
    Json,
    Lora,
    Model,
    Output,
    Page,
    Plan,
    Priority,
    Status,
    Voice,
    build,
)
from inkmill.client.schema import read_fields
from inkmill.client.transport import Flow, path_to

_HOLD_SECONDS = 25  # under the 30 s at which the strictest routers cut a silent request
_GROUP_POLL_SECONDS = 1.0

Input = str | Mapping[str, object]


class Options(TypedDict, total=False):
    """The fields of a request other than its input."""

    model: str | None
    priority: Priority | None
    webhook: str | None
    deadline_seconds: float | None
    metadata: Mapping[str, object] | None
    group: str | None
    destination: str | None


class Filters(TypedDict, total=False):
    """Which jobs to list. `owner` is for operators: a key's id or label, or `*` for all."""

    status: Status | None
    group: str | None
    created_after: datetime | str | None
    owner: str | None


class Flows(AccountFlows):
    """The logic of each of `Client`'s methods, with no I/O, which `AsyncClient` shares."""

    _models: Sequence[Model] = ()  # as they were last listed

    def submit(
        self, input: Input, *, idempotency_key: str | None = None, **options: Unpack[Options]
    ) -> Flow[Job]:
        """Queue a job for a prompt, or for a mapping of the model's fields."""
        body = yield from self._body(input, options)
        # With a key, a request whose answer was lost can be sent again and still make one job.
        headers = {"idempotency-key": idempotency_key or uuid.uuid4().hex}
        request = self._request("POST", "/v1/jobs", body=body, headers=headers)
        return Job.parse((yield from self._json(request)))

    def check(self, input: Input, **options: Unpack[Options]) -> Flow[Plan]:
        """Validate a request and its files, and return it with its defaults. Nothing is queued."""
        body = yield from self._body(input, options)
        return build(Plan, (yield from self._json(self._request("POST", "/v1/jobs/check", body=body))))

    def generate(
        self, input: Input, *, timeout_seconds: float | None = None, **options: Unpack[Options]
    ) -> Flow[Job]:
        """Submit a job, and wait for it to succeed. Raises JobFailed or WaitTimeout."""
        job = yield from self.submit(input, **options)
        job = yield from self.wait(job, timeout_seconds=timeout_seconds)
        if job.status != "succeeded":
            raise JobFailed(job)
        return job

    def get(self, job: Job | str) -> Flow[Job]:
        """Read the job as it stands now."""
        return self._read_job(job, hold_seconds=0)

    def _read_job(self, job: Job | str, hold_seconds: float) -> Flow[Job]:
        query = {"wait": f"{hold_seconds:.3f}" if hold_seconds > 0 else None}
        request = self._request("GET", path_to("jobs", job), query=query, hold_seconds=hold_seconds)
        return Job.parse((yield from self._json(request)))

    def wait(
        self,
        job: Job | str,
        *,
        timeout_seconds: float | None = None,
        on_poll: Callable[[Job], object] | None = None,
    ) -> Flow[Job]:
        """Return the job once it has ended, even if it failed. Until then, `on_poll` gets it at each poll.

        Raises WaitTimeout.
        """
        deadline = time.monotonic() + (float("inf") if timeout_seconds is None else timeout_seconds)
        while isinstance(job, str) or not job.ended:
            if on_poll and isinstance(job, Job):
                on_poll(job)
            job = yield from self._read_job(job, min(_HOLD_SECONDS, deadline - time.monotonic()))
            if not job.ended and time.monotonic() >= deadline:
                raise WaitTimeout(job)
        return job

    def cancel(self, job: Job | str) -> Flow[Job]:
        """Stop the job. One that has already ended stays as it is."""
        return Job.parse((yield from self._json(self._request("POST", f"{path_to('jobs', job)}/cancel"))))

    def delete(self, job: Job | str, *, destinations: bool = False) -> Flow[None]:
        """Erase a job, with its inputs and outputs. `destinations` adds those that still hold its files."""
        query = {"destinations": json.dumps(destinations)}
        yield from self._send(self._request("DELETE", path_to("jobs", job), query=query))

    def retry(self, job: Job | str, *, idempotency_key: str | None = None) -> Flow[Job]:
        """Queue a new job with an ended one's request, seed and files."""
        headers = {"idempotency-key": idempotency_key or uuid.uuid4().hex}
        request = self._request("POST", f"{path_to('jobs', job)}/retry", headers=headers)
        return Job.parse((yield from self._json(request)))

    def resend_webhook(self, job: Job | str) -> Flow[Job]:
        """Have an ended job's webhook sent again."""
        return Job.parse((yield from self._json(self._request("POST", f"{path_to('jobs', job)}/webhook"))))

    def jobs(
        self, *, limit: int | None = None, cursor: str | None = None, **filters: Unpack[Filters]
    ) -> Flow[Page]:
        """List jobs, newest first. The filters are `status`, `group`, `created_after` and `owner`."""
        query: Json = {**filters, "limit": limit, "cursor": cursor}
        if isinstance(moment := filters.get("created_after"), datetime):
            query["created_after"] = moment.astimezone().isoformat()
        page = yield from self._json(self._request("GET", "/v1/jobs", query=query))
        return Page([Job.parse(job) for job in page["data"]], page["next"])

    def group(self, name: str) -> Flow[Group]:
        """Count a group's jobs by status."""
        return build(Group, (yield from self._json(self._request("GET", path_to("groups", name)))))

    def wait_for_group(self, name: str, *, timeout_seconds: float | None = None) -> Flow[Group]:
        """Return the group once all its jobs have ended, or as it stands when the time is up."""
        deadline = time.monotonic() + (float("inf") if timeout_seconds is None else timeout_seconds)
        while True:
            group = yield from self.group(name)
            seconds_left = deadline - time.monotonic()
            if not group.unfinished or seconds_left <= 0:
                return group
            yield min(_GROUP_POLL_SECONDS, seconds_left)

    def close_group(self, name: str, *, webhook: str | None = None) -> Flow[Group]:
        """Let no more jobs join. `webhook` gets one `group.ended` when all have ended."""
        request = self._request("POST", f"{path_to('groups', name)}/close", body={"webhook": webhook})
        return build(Group, (yield from self._json(request)))

    def cancel_group(self, name: str) -> Flow[Group]:
        """Cancel the group's unfinished jobs. It stays open."""
        request = self._request("POST", f"{path_to('groups', name)}/cancel")
        return build(Group, (yield from self._json(request)))

    def delete_group(self, name: str, *, destinations: bool = False) -> Flow[None]:
        """Erase the group, and each of its jobs as `delete` does."""
        query = {"destinations": json.dumps(destinations)}
        yield from self._send(self._request("DELETE", path_to("groups", name), query=query))

    def upload(self, file: object) -> Flow[File]:
        """Send a path, bytes, an open file or a PIL image once, to use it in many jobs."""
        request = self._request("POST", "/v1/files", uploads={"file": files.named_content(file)})
        return build(File, (yield from self._json(request)))

    def delete_file(self, file: File | str) -> Flow[None]:
        """Erase an upload. Jobs that were submitted with it keep their own copies."""
        file_id = file.removeprefix("file:") if isinstance(file, str) else file.id
        yield from self._send(self._request("DELETE", path_to("files", file_id)))

    def voices(self) -> Flow[list[Voice]]:
        """List the presets, and then the voices that this key keeps."""
        listing = yield from self._json(self._request("GET", "/v1/audio/voices"))
        return [build(Voice, voice) for voice in listing["data"]]

    def create_voice(self, name: str, recording: object, *, ref_text: str | None = None) -> Flow[Voice]:
        """Keep a path, bytes or an open file as a voice to clone. `ref_text` is what it says."""
        uploads = {"audio_sample": files.named_content(recording)}
        form = {"name": name, "ref_text": ref_text or ""}
        request = self._request("POST", "/v1/audio/voices", uploads=uploads, form=form)
        return build(Voice, (yield from self._json(request)))

    def delete_voice(self, voice: Voice | str) -> Flow[None]:
        """Erase a voice, which may be given by its name. Jobs that were submitted keep their own copies."""
        yield from self._send(self._request("DELETE", path_to("audio/voices", voice)))

    def loras(self) -> Flow[list[Lora]]:
        """List the adapters that this key keeps."""
        listing = yield from self._json(self._request("GET", "/v1/loras"))
        return [build(Lora, lora) for lora in listing["data"]]

    def upload_lora(self, name: str, path: str | os.PathLike[str]) -> Flow[Lora]:
        """Keep a safetensors file as an adapter of this key, in place of any of that name."""
        stream = files.FileStream(path)
        headers = {"content-type": "application/octet-stream", "content-length": str(stream.size)}
        request = self._request("PUT", path_to("loras", name), headers=headers)
        request.stream = stream
        return build(Lora, (yield from self._json(request)))

    def delete_lora(self, name: str) -> Flow[None]:
        yield from self._send(self._request("DELETE", path_to("loras", name)))

    def captions(self, job: Job | str, format: Literal["vtt", "srt"] = "vtt") -> Flow[str]:
        """Return the sentences of a speech that was made with `timestamps`, as WebVTT or SRT."""
        request = self._request("GET", f"{path_to('jobs', job)}/captions", query={"format": format})
        return (yield from self._send(request)).text

    def models(self) -> Flow[list[Model]]:
        """List the models, with the schemas of their inputs."""
        listing = yield from self._json(self._request("GET", "/v1/models"))
        self._models = [build(Model, model) for model in listing["data"]]
        return list(self._models)

    def model(self, name: str | None = None) -> Flow[Model]:
        """Return the model of that name, or the one that a job gets if it names none."""
        known = self._models if name in (None, *(model.id for model in self._models)) else []
        known = known or (yield from self.models())
        for model in known:
            if model.id == name or (name is None and model.default):
                return model
        fault = "No model was named"
        if name is not None:
            fault = f"There is no model {json.dumps(name)}"
            try:  # The list lacks a model that failed to load, and only the service can say so.
                return build(Model, (yield from self._json(self._request("GET", path_to("models", name)))))
            except APIError as refusal:
                if refusal.status != 404:
                    raise
        names = ", ".join(model.id for model in known)
        raise APIError(f"{fault}. The service has: {names}.", 400, "model_not_found", "model")

    def fleet(self) -> Flow[Json]:
        """Return the workers and each model's load."""
        return (yield from self._json(self._request("GET", "/v1/fleet")))

    def download(self, output: Output) -> Flow[bytes]:
        """Return one output's bytes, checked against its checksum. An expired link is renewed."""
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
        """Wait for the job, and write its outputs as `target`, `target-2` and so on, or into a folder.

        Nothing is converted, so another format's extension is refused. The input's `output_format` chooses.
        """
        if files.is_url(target):
            raise InkmillError(f"The target is {os.fspath(target)!r}, but should be a path on this machine.")
        job = yield from self.wait(job)
        if job.status != "succeeded":
            raise JobFailed(job)
        paths = files.destinations(job, target)
        for output, path in zip(job.output, paths, strict=True):
            files.write_whole(path, (yield from self.download(output)))
        return paths

    def events_request(self, job: Job | str, previews: bool) -> httpx.Request:
        query = {"previews": json.dumps(previews)}
        return self._request("GET", f"{path_to('jobs', job)}/events", query=query, hold_seconds=_HOLD_SECONDS)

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
