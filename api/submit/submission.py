"""Takes a job in: check it, copy its files to the store, and add it to the queue."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from pydantic import BaseModel, JsonValue

from inkmill.api.http.auth import Caller
from inkmill.api.models import Models
from inkmill.api.outbound import Outbound, parse_url
from inkmill.api.pairing import Pairing
from inkmill.api.submit.fetch import Fetcher
from inkmill.api.submit.names import destination_for, with_format_of
from inkmill.api.submit.planning import Planner, outline
from inkmill.api.submit.request import JobRequest, check_priority, check_webhook, read_request
from inkmill.api.views import PlanView
from inkmill.infra.accounts.loras import kept_loras
from inkmill.infra.errors import Conflict, KeyRevoked, NotFound, TooMany, Unavailable
from inkmill.infra.queue.groups import Groups
from inkmill.infra.queue.job import Job, Order, Priority, Source, Status, new_id
from inkmill.infra.queue.jobs import Admission, JobQueue
from inkmill.infra.settings import Settings
from inkmill.infra.store import Store, layout
from inkmill.infra.store.owners import note_owner
from inkmill.pipeline.family import Attachment, Link, Model, clones
from inkmill.pipeline.lora.library import refuse_others_loras, with_whole_names

log = logging.getLogger(__name__)

_MOST_RETRIES_FOLLOWED = 100
_NO_UPLOADS: Mapping[str, bytes] = {}


@dataclass(frozen=True)
class Draft:
    """A job that has passed its checks, and is not yet stored."""

    order: Order
    files: Sequence[bytes | None]  # None for an output that an unfinished job has yet to make
    cost: float = 0
    native_only: bool = False
    priority: Priority = Priority.NORMAL
    deadline_seconds: float | None = None


@dataclass(frozen=True)
class _Parsed:
    """A request that has passed every check that needs none of its files."""

    request: JobRequest
    model_name: str
    model: Model
    input: BaseModel
    links: Sequence[Link]
    warnings: Sequence[str]


@dataclass(frozen=True)
class Submissions:
    """Makes jobs in one pass: parse the request, fetch its files, plan, store the files, and enqueue."""

    models: Models
    fetcher: Fetcher
    planner: Planner
    outbound: Outbound
    pairing: Pairing
    queue: JobQueue
    groups: Groups
    store: Store
    settings: Settings

    async def submit(
        self,
        caller: Caller,
        body: JsonValue,
        *,
        idempotency_key: str | None = None,
        uploads: Mapping[str, bytes] = _NO_UPLOADS,
        warnings: Sequence[str] = (),
        listened: bool = False,
    ) -> Job:
        """`body` is that of POST /v1/jobs. A link whose source is a key of `uploads` gets those bytes."""
        self.pairing.refuse_if_mismatched()
        parsed = await self._parse(caller, body, warnings)
        admission = Admission(
            id=new_id(caller.owner, idempotency_key),
            owner=caller.owner,
            model=parsed.model_name,
            fingerprint=await asyncio.to_thread(fingerprint, body, uploads) if idempotency_key else "",
            quota=caller.quota,
            group=parsed.request.group,
        )
        if parsed.links:  # Check the limits before fetching any file, and do not count the request twice.
            if earlier := await self.queue.admit(admission):
                return earlier
            admission = replace(admission, quota=caller.quota.model_copy(update={"per_minute": None}))
        async with self.fetcher.slot(caller) if parsed.links else nullcontext():
            return await self._enqueue(
                admission, await self._draft(caller, parsed, uploads), listened=listened
            )

    async def check(self, caller: Caller, body: JsonValue) -> PlanView:
        """What `submit` would make of a body. Nothing is stored, queued or charged."""
        parsed = await self._parse(caller, body, ())
        async with self.fetcher.slot(caller):
            order = (await self._draft(caller, parsed, _NO_UPLOADS)).order
        return PlanView(model=parsed.model_name, input=order.input, warnings=order.warnings)

    async def retry(self, caller: Caller, job: Job, idempotency_key: str | None) -> Job:
        """A new job with an ended one's order and files, and the same owner."""
        self.pairing.refuse_if_mismatched()
        if not job.status.ended:
            message = f"This job's status is {job.status}. Only one that has ended can be retried."
            raise Conflict(message, code="job_not_ended")
        check_priority(caller, job.priority)
        order = job.order
        update: dict[str, object] = {"moderated": self.settings.moderation_url is not None}
        update["sources"] = [await self._latest(source) for source in order.sources]
        group = await self.groups.get(job.owner, job.group) if job.group else None
        is_closed = bool(group and group.closed)
        if is_closed:
            update["warnings"] = [*order.warnings, "Its group is closed, so this retry belongs to none."]
        order = order.model_copy(update=update)
        admission = Admission(
            id=new_id(job.owner, idempotency_key),
            owner=job.owner,
            model=job.model,
            fingerprint=f"retry of {job.id}",
            quota=caller.quota,
            group=None if is_closed else job.group,
        )
        async with self.fetcher.slot(caller):
            draft = Draft(
                order,
                await self._files_of(order),
                cost=job.cost,
                native_only=job.native_only,
                priority=job.priority,
                deadline_seconds=job.deadline - job.created if job.deadline else None,
            )
            return await self._enqueue(admission, draft, retry_of=job.id)

    async def _parse(self, caller: Caller, body: JsonValue, warnings: Sequence[str]) -> _Parsed:
        request = read_request(caller, body, self.settings)
        name, model = self.models.choose(request.model)
        if request.destination and "output_format" in model.input_type.model_fields:
            request.input = with_format_of(request.destination, request.input)
        if request.webhook is not None:
            warnings = [*warnings, *await check_webhook(self.outbound, request.webhook)]
        if clones(model):
            request.input = await self.fetcher.with_kept_voice(caller, request.input)
        if request.input.get("loras"):
            own = await asyncio.to_thread(kept_loras, self.store, caller.owner)
            request.input = with_whole_names(request.input, caller.owner, own)
        parsed = model.parse(request.input)
        if not caller.operator:
            refuse_others_loras(request.input, caller.owner)
        return _Parsed(request, name, model, parsed, model.links(parsed), warnings)

    async def _draft(self, caller: Caller, parsed: _Parsed, uploads: Mapping[str, bytes]) -> Draft:
        request = parsed.request
        files = await self.fetcher.fetch(caller, parsed.links, uploads) if parsed.links else []
        attachments = [file for file in files if not isinstance(file, Source)]
        sources = []
        if len(attachments) == len(files):
            plan = await self.planner.plan(parsed.model, parsed.input, attachments)
        else:
            sources = [
                file if isinstance(file, Source) else Source(label=file.label, seed=file.seed)
                for file in files
            ]
            plan = outline(request.input, parsed.input, parsed.links, sources)
            if caller.quota.monthly_gpu_seconds:
                plan = replace(plan, cost=await self._estimate(parsed, files))
        order = Order(
            input=plan.input,
            outputs=plan.outputs,
            steps=plan.steps,
            warnings=[*parsed.warnings, *plan.warnings],
            metadata=request.metadata or {},
            webhook=request.webhook,
            base_url=caller.base_url if request.webhook else "",
            destination=destination_for(request.destination, plan.input) if request.destination else None,
            moderated=self.settings.moderation_url is not None,
            sources=sources,
        )
        return Draft(
            order,
            [None if isinstance(file, Source) else file.data for file in files],
            cost=plan.cost,
            native_only=plan.native_only,
            priority=request.priority or _usual_priority(caller),
            deadline_seconds=request.deadline_seconds,
        )

    async def _estimate(self, parsed: _Parsed, files: Sequence[Attachment | Source]) -> float:
        """A job that waits for others has no plan yet, but must count towards a monthly cap."""
        known: list[Attachment | Job] = []
        for file in files:
            found = await self.queue.get(str(file.parent)) if isinstance(file, Source) else file
            if found is None:  # Its parent was just erased, so it will never run.
                return 0
            known.append(found)
        return await self.planner.estimate(parsed.model, parsed.input, known)

    async def _enqueue(
        self, admission: Admission, draft: Draft, retry_of: str | None = None, listened: bool = False
    ) -> Job:
        keys = [layout.new_input_key(admission.id) for _ in draft.files]
        input_bytes = sum(len(data) for data in draft.files if data)
        if keys:
            await asyncio.to_thread(self.store.check_room, input_bytes)
            await asyncio.to_thread(note_owner, self.store, admission.owner, admission.id)
        for key, data in zip(keys, draft.files, strict=True):
            if data is not None:
                await asyncio.to_thread(self.store.put, key, data, "application/octet-stream")
        order = draft.order.model_copy(update={"files": keys, "listened": listened})
        try:
            job = await self.queue.submit(
                admission,
                order,
                cost=draft.cost,
                native_only=draft.native_only,
                priority=draft.priority,
                deadline_seconds=draft.deadline_seconds,
                receiver=receiver_of(admission.owner, order.webhook) if order.webhook else None,
                retry_of=retry_of,
                input_bytes=input_bytes,
            )
        except (Conflict, KeyRevoked, TooMany):
            # After Unavailable the files stay, because the job may exist and need them.
            await self._discard(keys)
            raise
        if job.order.files != keys:  # Another request with the same idempotency key came first.
            await self._discard(keys)
        log.info("Job accepted", extra={"job": job.id, "owner": job.owner})
        return job

    async def _discard(self, keys: Sequence[str]) -> None:
        if keys:
            with suppress(Unavailable):  # If this fails, the sweep finds them.
                await asyncio.to_thread(self.store.delete, keys)

    async def _latest(self, source: Source) -> Source:
        """If a source's parent did not succeed and has been retried, point the source at the latest retry."""
        parent = await self.queue.get(source.parent) if source.parent else None
        for _ in range(_MOST_RETRIES_FOLLOWED):
            if not parent or parent.status is Status.SUCCEEDED or not parent.retried_as:
                break
            label = f"job:{parent.retried_as}/{source.index}"
            source = source.model_copy(update={"parent": parent.retried_as, "label": label})
            parent = await self.queue.get(parent.retried_as)
        return source

    async def _files_of(self, order: Order) -> list[bytes | None]:
        files = []
        for position, key in enumerate(order.files):
            is_awaited = bool(order.sources and order.sources[position].parent)
            data = None if is_awaited else await asyncio.to_thread(self.store.get, key)
            if data is None and not is_awaited:
                raise NotFound("One of the job's input files is gone from the store.", code="input_missing")
            files.append(data)
        return files


def fingerprint(body: JsonValue, uploads: Mapping[str, bytes]) -> str:
    """The same for the same request, however its JSON was spaced or ordered."""
    digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode())
    for name in sorted(uploads):
        digest.update(hashlib.sha256(uploads[name]).digest())
    return digest.hexdigest()[:32]


def receiver_of(owner: str, webhook: str) -> str:
    """A name for one owner's webhooks to one host."""
    return hashlib.sha256(f"{owner} {parse_url(webhook).netloc!r}".encode()).hexdigest()[:16]


def _usual_priority(caller: Caller) -> Priority:
    return Priority.LOW if caller.quota.max_priority is Priority.LOW else Priority.NORMAL
