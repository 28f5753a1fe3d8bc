"""From a request's body to a plan: check it, fetch the files that it names, and ask the model."""

import asyncio
import copy
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any
from weakref import WeakValueDictionary

import pydantic_core
from pydantic import BaseModel, BeforeValidator, Field, JsonValue

from inkmill.api.http.auth import Caller
from inkmill.api.outbound import DownloadTooLarge, Outbound, OutboundError, UrlRefused, parse_url
from inkmill.api.submit.names import Destination, GroupName
from inkmill.infra.accounts.uploads import Uploads
from inkmill.infra.errors import BadRequest, Forbidden, TooLarge
from inkmill.infra.queue.job import ID_PATTERN, Need, Order, Priority, Source, Status
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import DAY_SECONDS
from inkmill.infra.store import Store
from inkmill.pipeline.family import Attachment, Link, Model, Plan
from inkmill.pipeline.lora.library import refuse_others_loras
from inkmill.pipeline.pictures.inline import check_size, decode_inline
from inkmill.pipeline.validation import shown, validate

_JOB_LINK = re.compile(rf"job:({ID_PATTERN.pattern})(?:/([0-9]{{1,4}}))?")
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{1,15}):", re.IGNORECASE)
_SMALL_INPUT_BYTES = 4096  # Planning so small an input is quicker than handing it to a thread.
_DECODES = 3  # how many run at once; each may hold a picture of the largest size
_PLANS_PER_OWNER = 8  # how many run at once; each may hold all of a job's files
_LOOK_UP_SECONDS = 2


def _no_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


class JobRequest(BaseModel, extra="forbid"):
    model: str | None = Field(None, description="Optional where one model is served.")
    input: dict[str, JsonValue]
    webhook: str | None = Field(
        None, description="An http(s) URL that gets one signed POST when the job ends."
    )
    priority: Priority | None = Field(None, description="`normal` unless given.")
    deadline_seconds: Annotated[float, BeforeValidator(_no_truth_value)] | None = Field(
        None, gt=0, le=365 * DAY_SECONDS, description="The job fails if it has not ended this long from now."
    )
    metadata: dict[str, JsonValue] | None = Field(None, description="Yours. It comes back on the job.")
    group: GroupName | None = Field(
        None, description="A name of your choosing. The first job makes the group."
    )
    destination: Destination | None = Field(
        None, description="A path in your folder of the store, where the outputs are kept for good."
    )


class Intake:
    """The checks on a request, and the limits on how many are fetching or decoding files at once."""

    def __init__(
        self, queue: JobQueue, store: Store, uploads: Uploads, outbound: Outbound, settings: Settings
    ) -> None:
        self._uploads = uploads
        self._queue = queue
        self._store = store
        self._outbound = outbound
        self._settings = settings
        self._decoding = asyncio.Semaphore(_DECODES)
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def read(self, caller: Caller, body: JsonValue) -> JobRequest:
        """Check everything around `input`."""
        request = validate(JobRequest, body)
        if request.priority:
            self.check_priority(caller, request.priority)
        if request.metadata:
            self._check_metadata(request.metadata)
        return request

    def check_priority(self, caller: Caller, priority: Priority) -> None:
        highest = caller.quota.max_priority
        if priority.outranks(highest):
            raise Forbidden(
                f'priority is "{priority}", but this key\'s highest is "{highest}".',
                param="priority",
                code="priority_not_allowed",
            )

    def check_loras(self, caller: Caller, request: Mapping[str, JsonValue]) -> None:
        if not caller.operator:
            refuse_others_loras(request, caller.owner)

    async def check_webhook(self, webhook: str) -> list[str]:
        """Refuse a webhook that could never be sent, and return a warning if it cannot be sent now."""
        try:
            async with asyncio.timeout(_LOOK_UP_SECONDS):
                await self._outbound.check(parse_url(webhook))
        except UrlRefused as error:
            raise BadRequest(f"webhook {error}.", param="webhook", code=error.code) from None
        except OutboundError as error:
            return [f"webhook {error}. It will be tried all the same."]
        except TimeoutError:
            pass  # every delivery checks again
        return []

    def slot(self, caller: Caller) -> asyncio.Semaphore:
        """Limits how many of one owner's requests hold files, so that its slow URLs delay nobody else."""
        return self._slots.setdefault(caller.owner, asyncio.Semaphore(_PLANS_PER_OWNER))

    async def attach(
        self, caller: Caller, links: Sequence[Link], uploads: Mapping[str, bytes]
    ) -> list[Attachment | Source]:
        """Each link's content, or for the output of a job that has not ended, where it will come from."""
        fetches = [asyncio.create_task(self._attachment(caller, link, uploads)) for link in links]
        try:
            return [await fetch for fetch in fetches]  # in order, so that the first fault is the one named
        finally:
            for fetch in fetches:
                fetch.cancel()
            await asyncio.gather(*fetches, return_exceptions=True)

    async def plan(
        self, model: Model, request: Mapping[str, JsonValue], attachments: Sequence[Attachment]
    ) -> Plan:
        blocks = attachments or self._settings.loras
        if not blocks and len(pydantic_core.to_json(request)) <= _SMALL_INPUT_BYTES:
            return model.plan(request, attachments)
        async with self._decoding:
            return await asyncio.to_thread(model.plan, request, attachments)

    def outline(
        self, model: Model, request: dict[str, JsonValue], links: Sequence[Link], sources: Sequence[Source]
    ) -> Plan:
        """A provisional plan, with a cost of 0, for a job whose files do not all exist yet."""
        filled = validate(model.input_type, request, under="input").model_dump(mode="json")
        outline = copy.deepcopy(request)
        for link, source in zip(links, sources, strict=True):
            *path, last = (
                int(part) if part.isdigit() else part for part in re.findall(r"\w+", link.param)[1:]
            )
            holder: Any = outline
            for part in path:
                holder = holder[part]
            holder[last] = source.label
        if "output_format" in filled:
            outline["output_format"] = filled["output_format"]
        return Plan(outline, [], filled.get("n") or 1, filled.get("num_inference_steps") or 1, 0)

    def _check_metadata(self, metadata: dict[str, JsonValue]) -> None:
        try:
            size = len(
                json.dumps(metadata, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()
            )
        except ValueError:
            raise BadRequest("metadata holds a number too large for JSON.", param="metadata") from None
        if size > (limit := self._settings.max_metadata_bytes):
            raise TooLarge(f"metadata is {size:,} bytes, but may be at most {limit:,}.", param="metadata")

    async def _attachment(
        self, caller: Caller, link: Link, uploads: Mapping[str, bytes]
    ) -> Attachment | Source:
        max_bytes = self._settings.max_image_bytes
        if uploads and link.source in uploads:
            check_size(len(uploads[link.source]), link.param, max_bytes)
            return await asyncio.to_thread(_unnamed, uploads[link.source])
        match scheme[1].lower() if (scheme := _SCHEME.match(link.source)) else "data":
            case "data":
                return await asyncio.to_thread(
                    lambda: _unnamed(decode_inline(link.source, link.param, max_bytes))
                )
            case "job":
                return await self._earlier_output(caller, link)
            case "file" if not link.source.strip().partition(":")[2].startswith("/"):
                return await self._upload(caller, link)
            case "http" | "https":
                return await self._download(link)
            case other:
                raise BadRequest(
                    f"{link.param} is a {other}: URL. Send a data URL, base64, an http(s) URL, "
                    "job:ID or file:ID.",
                    param=link.param,
                    code=UrlRefused.code,
                )

    async def _download(self, link: Link) -> Attachment:
        try:
            url = parse_url(link.source)
            data = await self._outbound.download(
                link.source, self._settings.max_image_bytes, self._settings.fetch_seconds
            )
        except OutboundError as error:
            refusal = TooLarge if isinstance(error, DownloadTooLarge) else BadRequest
            raise refusal(f"The URL in {link.param} {error}.", param=link.param, code=error.code) from None
        return Attachment(data, f"{url.scheme}://{url.netloc.decode()}{url.path}"[:200])  # no signed query

    async def _upload(self, caller: Caller, link: Link) -> Attachment:
        upload_id = link.source.strip().partition(":")[2]
        data = await self._uploads.use(caller.owner, upload_id)
        if data is None:
            message = f"{link.param} is {shown(link.source)}, but you have no such file. It may have expired."
            raise BadRequest(message, param=link.param, code="file_not_found")
        return Attachment(data, f"file:{upload_id}")

    async def _earlier_output(self, caller: Caller, link: Link) -> Attachment | Source:
        def unusable(reason: str) -> BadRequest:
            message = f"{link.param} is {shown(link.source)}, but {reason}."
            return BadRequest(message, param=link.param, code="unusable_job")

        named = _JOB_LINK.fullmatch(link.source.strip())
        job = await self._queue.get(named[1]) if named else None
        if not named or not job or not caller.may_see(job):
            raise unusable("you have no such job. Write job:ID or job:ID/INDEX")
        if job.status.ended and job.status is not Status.SUCCEEDED:
            raise unusable(f"that job's status is {job.status}. Only one that has succeeded has outputs")
        index = int(named[2] or 0)
        if index >= job.order.outputs:
            raise unusable(f"that job's outputs are numbered from 0 to {job.order.outputs - 1}")
        if not job.status.ended:
            return Source(label=f"job:{job.id}/{index}", parent=job.id, index=index)
        if (data := await asyncio.to_thread(self._store.get, job.outputs[index].key)) is None:
            raise unusable("that job's outputs have expired")
        return Attachment(data, f"job:{job.id}/{index}", job.outputs[index].seed)


def needs_of(order: Order, group: str | None, model_needs: Collection[str]) -> set[str]:
    """What a worker must be capable of to run this job."""
    used = {Need.DESTINATION: order.destination, Need.GROUP: group, Need.MODERATION: order.moderated}
    return {*model_needs, *(need for need, value in used.items() if value)}


def _unnamed(data: bytes) -> Attachment:
    return Attachment(data, f"sha256:{hashlib.sha256(data).hexdigest()}")
