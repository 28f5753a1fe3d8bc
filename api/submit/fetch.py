"""Fetches the files that a request names: inline, by URL, from an upload, a voice or an earlier job."""

import asyncio
import hashlib
import re
from collections.abc import Mapping, Sequence
from weakref import WeakValueDictionary

from pydantic import JsonValue

from inkmill.api.http.auth import Caller
from inkmill.api.outbound import DownloadTooLarge, Outbound, OutboundError, UrlRefused, parse_url
from inkmill.infra.accounts.uploads import Uploads
from inkmill.infra.accounts.voices import Voices
from inkmill.infra.errors import BadRequest, TooLarge
from inkmill.infra.queue.job import ID_PATTERN, Source, Status
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.settings import Settings
from inkmill.infra.store import Store
from inkmill.pipeline.family import Attachment, Link
from inkmill.pipeline.pictures.inline import check_size, decode_inline
from inkmill.pipeline.validation import shown

_JOB_LINK = re.compile(rf"job:({ID_PATTERN.pattern})(?:/([0-9]{{1,4}}))?")
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{1,15}):", re.IGNORECASE)
_REQUESTS_PER_OWNER = 8  # how many fetch at once; each may hold all of a job's files


class Fetcher:
    def __init__(
        self,
        queue: JobQueue,
        store: Store,
        uploads: Uploads,
        voices: Voices,
        outbound: Outbound,
        settings: Settings,
    ) -> None:
        self._uploads = uploads
        self._voices = voices
        self._queue = queue
        self._store = store
        self._outbound = outbound
        self._settings = settings
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def slot(self, caller: Caller) -> asyncio.Semaphore:
        """Limits how many of one owner's requests hold files, so that its slow URLs delay nobody else."""
        return self._slots.setdefault(caller.owner, asyncio.Semaphore(_REQUESTS_PER_OWNER))

    async def fetch(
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

    async def with_kept_voice(self, caller: Caller, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """If an input's `voice` is one that the caller keeps, the input that clones its recording."""
        name = given.get("voice")
        if not isinstance(name, str) or given.get("ref_audio"):
            return given
        voice = await self._voices.find(caller.owner, name)
        if voice is None:
            return given
        ref_text = given.get("ref_text") or voice.ref_text
        cloning = given | {"voice": None, "ref_audio": f"voice:{voice.id}", "ref_text": ref_text}
        if not ref_text:
            cloning["x_vector_only_mode"] = True
        return cloning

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
            case "voice":
                return await self._voice(caller, link)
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

    async def _voice(self, caller: Caller, link: Link) -> Attachment:
        voice = await self._voices.find(caller.owner, link.source.strip().partition(":")[2])
        if voice and (data := await self._voices.read(voice)):
            return Attachment(data, f"voice:{voice.id}")
        message = f"{link.param} is {shown(link.source)}, but you have no such voice."
        raise BadRequest(message, param=link.param, code="voice_not_found")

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


def _unnamed(data: bytes) -> Attachment:
    return Attachment(data, f"sha256:{hashlib.sha256(data).hexdigest()}")
