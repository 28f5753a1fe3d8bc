"""All that a caller can do with jobs. Every route is a thin layer over this."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from urllib.parse import quote

from fastapi import Request
from pydantic import JsonValue

from inkmill.api.changes import Changes
from inkmill.api.chores.dependents import Dependents
from inkmill.api.chores.pairing import Pairing
from inkmill.api.http.auth import Authenticator, Caller
from inkmill.api.http.links import events_path
from inkmill.api.loras import open_loras
from inkmill.api.outbound import Outbound
from inkmill.api.submit.request import Intake
from inkmill.api.submit.submission import Submissions, fingerprint
from inkmill.api.views import JobView, OutputView, PlanView, view_job
from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.accounts.uploads import Uploads
from inkmill.infra.errors import BadRequest, Conflict, NotFound, Unavailable
from inkmill.infra.outages import wait_for
from inkmill.infra.queue.dependencies import Dependencies
from inkmill.infra.queue.fleet import Fleet
from inkmill.infra.queue.groups import Groups
from inkmill.infra.queue.job import ID_PATTERN, Job, Output, Preview, new_id
from inkmill.infra.queue.jobs import Application, JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.infra.store import Store, layout
from inkmill.infra.store.links import LinkSigner
from inkmill.pipeline.family import Model
from inkmill.pipeline.validation import shown

log = logging.getLogger(__name__)

_WATCH_SECONDS = 4
_REREAD_SECONDS = 20  # changes are announced, so this is only a safety net
_ERASED_AT_ONCE = 16
_NO_UPLOADS: Mapping[str, bytes] = {}


class Service:
    """One API process's parts, and the operations on jobs, each of which checks who is calling."""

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
        self.keyring = Keyring(database)
        self.loras = open_loras(settings) if settings.loras else None
        self.groups = Groups(database)
        self.uploads = Uploads(database, store)
        self.pairing = Pairing(database, store, self.queue, settings)
        self.intake = Intake(self.queue, store, self.uploads, outbound, settings)
        self.dependents = Dependents(
            Dependencies(database, settings), self.queue, store, self.intake, lambda: self.models
        )
        self._submissions = Submissions(self.intake, self.queue, self.groups, store, settings)

    def model(self, name: str | None) -> tuple[str, Model]:
        name = self.default_model if name is None else name
        if name is None or name not in self.models:
            message = f"model is {shown(name)}, but this server has {', '.join(self.models)}."
            raise BadRequest(message, param="model", code="model_not_found")
        return name, self.models[name]

    async def check(self, caller: Caller, body: JsonValue) -> PlanView:
        """What `submit` would make of a body. Nothing is stored, queued or charged."""
        request = self.intake.read(caller, body)
        name, model = self.model(request.model)
        order = await self._submissions.check(caller, request, model)
        return PlanView(model=name, input=order.input, warnings=order.warnings)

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
        self.pairing.refuse_if_mismatched()
        request = self.intake.read(caller, body)
        name, model = self.model(request.model)
        application = Application(
            id=new_id(caller.owner, idempotency_key),
            owner=caller.owner,
            model=name,
            fingerprint=await asyncio.to_thread(fingerprint, body, uploads) if idempotency_key else "",
            quota=caller.quota,
            group=request.group,
        )
        return await self._submissions.submit(caller, application, request, model, uploads, warnings)

    async def retry(self, caller: Caller, job_id: str, idempotency_key: str | None) -> Job:
        self.pairing.refuse_if_mismatched()
        return await self._submissions.retry(caller, await self.get(caller, job_id), idempotency_key)

    async def resend_webhook(self, caller: Caller, job_id: str) -> Job:
        job = await self.get(caller, job_id)
        if not job.order.webhook:
            raise Conflict("This job was submitted without a webhook.", code="no_webhook")
        if not job.status.ended:
            message = f"This job's status is {job.status}. Its webhook is sent when it ends."
            raise Conflict(message, code="job_not_ended")
        return await self.queue.resend_webhook(job_id) or job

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
        self, caller: Caller, job_id: str, *, steps: bool = True, previews: bool = False
    ) -> AsyncIterator[tuple[Job, Preview | None]]:
        """Yield the job and any new preview at each change and each second, until the job or the API ends.

        With `steps`, its worker is asked to report its progress often, and each report is a change.
        """
        watched_at, last_preview = -math.inf, None
        with self.changes.of(job_id) as changed:
            job = await self.get(caller, job_id)
            while not job.status.ended and not self.changes.closed:
                preview = None
                with suppress(Unavailable):
                    if steps and time.monotonic() - watched_at > _WATCH_SECONDS / 2:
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
        """Stop a job and erase it. Its outputs' copies at a destination stay."""
        await self.get(caller, job_id)
        await self._erase(job_id)
        log.info("Job erased", extra={"job": job_id})

    async def erase_owner(self, owner: str) -> None:
        """Erase all of a revoked key's jobs, groups and files. Its usage stays. It is safe to repeat."""
        while jobs := (await self.queue.page(owner, None, None, _ERASED_AT_ONCE))[0]:
            await asyncio.gather(*(self._erase(job.id) for job in jobs))
        await self.groups.erase_all(owner)
        await self.uploads.erase_all(owner)
        notes = self.store.scan(f"{layout.OWNERS}{owner}/")
        while page := await asyncio.to_thread(list, islice(notes, _ERASED_AT_ONCE)):
            folders = [f"{layout.OUTPUTS}{note.key.rpartition('/')[2]}/" for note in page]
            await asyncio.gather(*(asyncio.to_thread(self._empty, folder) for folder in folders))
        for folder in (layout.OWNERS, layout.UPLOADS, layout.DESTINATIONS):
            await asyncio.to_thread(self._empty, f"{folder}{owner}/")
        log.info("Key erased", extra={"owner": owner})

    async def read(self, output: Output) -> bytes:
        if (data := await asyncio.to_thread(self.store.get, output.key)) is None:
            raise NotFound("The job's outputs have expired.", code="output_expired")
        return data

    def view(self, job: Job, base_url: str) -> JobView:
        def view_output(output: Output) -> OutputView:
            stored_key = output.key
            if job.order.destination:
                stored_key = layout.destination_key(job.owner, job.order.destination, output.index)
            key = self.store.full_key(stored_key)
            cdn_url = self.settings.cdn_url
            url = f"{cdn_url}/{quote(key)}" if cdn_url else self.store.link(stored_key, base_url)
            is_expired = job.files_expired and not job.order.destination
            fields = output.details | output.model_dump(exclude={"index", "details"})
            fields |= {"key": key, "url": None if is_expired else url}
            return OutputView.model_validate(
                fields if output.width else fields | {"width": None, "height": None}
            )

        path = events_path(job.id)
        events_url = f"{base_url}{path}?{self.links.query(path, steady_since=job.created)}"
        return view_job(job, view_output, events_url)

    async def _erase(self, job_id: str) -> None:
        """The record goes last, so that after an outage the caller can try again."""
        await self.queue.cancel(job_id)
        await self.dependents.pass_on(job_id)
        for folder in (layout.INPUTS, layout.OUTPUTS):
            await asyncio.to_thread(self._empty, f"{folder}{job_id}/")
        await self.queue.erase(job_id)

    def _empty(self, folder: str) -> None:
        self.store.delete([found.key for found in self.store.scan(folder)])


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
