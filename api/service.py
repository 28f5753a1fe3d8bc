"""All that a caller can do with jobs. Every route is a thin layer over this."""

import asyncio
import hashlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from fastapi import Request
from pydantic import JsonValue

from inkmill.api.auth import Authenticator, Caller
from inkmill.api.changes import Changes
from inkmill.api.intake import Intake, JobRequest, fingerprint
from inkmill.api.links import events_path
from inkmill.api.outbound import Outbound, parse_url
from inkmill.api.views import JobView, OutputView, PlanView, view_job
from inkmill.infra.database import Database
from inkmill.infra.errors import BadRequest, Conflict, NotFound, TooMany, Unavailable
from inkmill.infra.fleet import Fleet
from inkmill.infra.job import ID_PATTERN, Job, Order, Output, Preview, Priority, new_id
from inkmill.infra.links import LinkSigner
from inkmill.infra.outages import wait_for
from inkmill.infra.queue import Application, JobQueue
from inkmill.infra.settings import Settings
from inkmill.infra.store import Store, layout
from inkmill.pipeline.family import Attachment, Model, Plan
from inkmill.pipeline.validation import shown

log = logging.getLogger(__name__)

_WATCH_SECONDS = 4
_REREAD_SECONDS = 20  # changes are announced, so this is only a safety net
_NO_UPLOADS: Mapping[str, bytes] = {}


class Service:
    def __init__(
        self,
        models: Mapping[str, Model],
        database: Database,
        store: Store,
        links: LinkSigner,
        authenticator: Authenticator,
        outbound: Outbound,
        settings: Settings,
    ) -> None:
        self.models = models
        # A worker that brings a second model must not break the callers who name none.
        self.default_model = next(iter(models)) if len(models) == 1 else None
        self.database = database
        self.store = store
        self.links = links
        self.authenticator = authenticator
        self.settings = settings
        self.queue = JobQueue(database, settings)
        self.fleet = Fleet(database, settings)
        self.changes = Changes()
        self._intake = Intake(self.queue, store, outbound, settings)

    def model(self, name: str | None) -> tuple[str, Model]:
        name = self.default_model if name is None else name
        if name is None or name not in self.models:
            message = f"model is {shown(name)}, but this server has {', '.join(self.models)}."
            raise BadRequest(message, param="model", code="model_not_found")
        return name, self.models[name]

    async def check(self, caller: Caller, body: JsonValue) -> PlanView:
        """What `submit` would make of a body. Nothing is stored, queued or charged."""
        request = self._intake.read(caller, body)
        name, model = self.model(request.model)
        links = model.links(request.input)
        warnings = await self._intake.check_webhook(request.webhook) if request.webhook is not None else []
        async with self._intake.turn(caller):
            plan = await self._intake.plan(model, request, await self._intake.attach(caller, links, {}))
        return PlanView(model=name, input=plan.input, warnings=warnings + plan.warnings)

    async def submit(
        self,
        caller: Caller,
        body: JsonValue,
        *,
        idempotency_key: str | None = None,
        uploads: Mapping[str, bytes] = _NO_UPLOADS,
        warnings: Sequence[str] = (),
    ) -> Job:
        """`body` is that of POST /v1/jobs. A link whose source is a key of `uploads` gets those bytes."""
        request = self._intake.read(caller, body)
        name, model = self.model(request.model)
        links = model.links(request.input)
        if request.webhook is not None:
            warnings = [*warnings, *await self._intake.check_webhook(request.webhook)]
        digest = await asyncio.to_thread(fingerprint, body, uploads) if idempotency_key else ""
        application = Application(
            new_id(caller.owner, idempotency_key), caller.owner, name, digest, caller.quota
        )
        if links:  # ask before the work of fetching them, and do not count the request twice
            if earlier := await self.queue.admit(application):
                return earlier
            application = replace(application, quota=caller.quota.model_copy(update={"per_minute": None}))
        async with self._intake.turn(caller) if links else nullcontext():
            attachments = await self._intake.attach(caller, links, uploads) if links else []
            plan = await self._intake.plan(model, request, attachments)
            plan = replace(plan, warnings=[*warnings, *plan.warnings])
            return await self._enqueue(caller, application, request, plan, attachments)

    async def get(self, caller: Caller, job_id: str) -> Job:
        job = await self.queue.get(job_id) if ID_PATTERN.fullmatch(job_id) else None
        if job is None or not caller.may_see(job):
            raise NotFound(f"There is no job {shown(job_id)}. It may have expired.", code="job_not_found")
        return job

    async def wait(self, caller: Caller, job_id: str, seconds: float | None) -> Job:
        """The job once it has ended, or as it stands when the time is up or this process is stopping."""
        end = time.monotonic() + (math.inf if seconds is None else seconds)
        with self.changes.of(job_id) as changed:
            while True:
                changed.clear()
                seconds_left = 0 if self.changes.closed else end - time.monotonic()
                try:
                    job = await self.get(caller, job_id)
                    if job.status.ended or seconds_left <= 0:
                        return job
                    await wait_for(changed, min(seconds_left, _REREAD_SECONDS))
                except Unavailable:
                    if seconds_left <= 0:
                        raise
                    await wait_for(changed, min(seconds_left, 1))

    async def follow(
        self, caller: Caller, job_id: str, *, previews: bool = False
    ) -> AsyncIterator[tuple[Job, Preview | None]]:
        """The job at each change and each second, with any new preview, until it or this process ends."""
        watched_at, last_preview = -math.inf, None
        with self.changes.of(job_id) as changed:
            job = await self.get(caller, job_id)
            while not job.status.ended and not self.changes.closed:
                preview = None
                with suppress(Unavailable):
                    if time.monotonic() - watched_at > _WATCH_SECONDS / 2:
                        await self.queue.watch(job_id, _WATCH_SECONDS, previews=previews)
                        watched_at = time.monotonic()
                    preview = await self.queue.preview(job_id) if previews and job.token else None
                yield job, None if preview == last_preview else preview
                last_preview = preview or last_preview
                await wait_for(changed, 1)
                changed.clear()
                with suppress(Unavailable):
                    job = await self.get(caller, job_id)
            yield job, None

    async def cancel(self, caller: Caller, job_id: str) -> Job:
        """A job that has ended stays as it is."""
        job = await self.get(caller, job_id)
        if not job.status.ended and (job := await self.queue.cancel(job_id) or job):
            log.info("Job canceled", extra={"job": job_id})
        return job

    async def delete(self, caller: Caller, job_id: str) -> None:
        """The record goes last, so that after an outage the caller can try again."""
        await self.cancel(caller, job_id)
        for folder in (layout.INPUTS, layout.OUTPUTS):
            await asyncio.to_thread(self._empty, f"{folder}{job_id}/")
        await self.queue.erase(job_id)
        log.info("Job erased", extra={"job": job_id})

    async def read(self, output: Output) -> bytes:
        if (data := await asyncio.to_thread(self.store.get, output.key)) is None:
            raise NotFound("The job's outputs have expired.", code="output_expired")
        return data

    def view(self, job: Job, base_url: str) -> JobView:
        def view_output(output: Output) -> OutputView:
            key, cdn_url = self.store.full_key(output.key), self.settings.cdn_url
            url = f"{cdn_url}/{key}" if cdn_url else self.store.link(output.key, base_url)
            fields = output.details | output.model_dump(exclude={"index", "details"})
            fields |= {"key": key, "url": None if job.files_expired else url}
            return OutputView.model_validate(
                fields if output.width else fields | {"width": None, "height": None}
            )

        path = events_path(job.id)
        events_url = f"{base_url}{path}?{self.links.query(path)}"
        return view_job(job, view_output, events_url)

    async def _enqueue(
        self,
        caller: Caller,
        application: Application,
        request: JobRequest,
        plan: Plan,
        attachments: Sequence[Attachment],
    ) -> Job:
        nonce = secrets.token_hex(6)
        files = {layout.input_key(application.id, nonce, i): file.data for i, file in enumerate(attachments)}
        for key, data in files.items():
            await asyncio.to_thread(self.store.put, key, data, "application/octet-stream")
        order = Order(
            input=plan.input,
            files=list(files),
            outputs=plan.outputs,
            steps=plan.steps,
            warnings=plan.warnings,
            metadata=request.metadata or {},
            webhook=request.webhook,
            base_url=caller.base_url if request.webhook else "",
        )
        try:
            job = await self.queue.submit(
                application,
                order,
                cost=plan.cost,
                priority=request.priority or _usual_priority(caller),
                deadline_seconds=request.deadline_seconds,
                lane=_lane(caller, request.webhook) if request.webhook else None,
            )
        except (Conflict, TooMany):  # not Unavailable, after which the job may exist and need its files
            await self._discard(order.files)
            raise
        if job.order.files != order.files:  # a twin with the same idempotency key got there first
            await self._discard(order.files)
        log.info("Job accepted", extra={"job": job.id, "owner": job.owner})
        return job

    async def _discard(self, keys: Sequence[str]) -> None:
        if keys:
            with suppress(Unavailable):  # if this fails, the sweep finds them
                await asyncio.to_thread(self.store.delete, keys)

    def _empty(self, folder: str) -> None:
        self.store.delete([found.key for found in self.store.scan(folder)])


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _usual_priority(caller: Caller) -> Priority:
    return Priority.LOW if caller.quota.max_priority is Priority.LOW else Priority.NORMAL


def _lane(caller: Caller, webhook: str) -> str:
    return hashlib.sha256(f"{caller.owner} {parse_url(webhook).netloc!r}".encode()).hexdigest()[:16]
