"""Calls an OpenAI-compatible server, and turns each failure into an error that retries or fails the job."""

import asyncio
import base64
import json
import ssl
from collections.abc import AsyncIterator, Container, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import httpx
from httpx_sse import EventSource
from pydantic import BaseModel, JsonValue, ValidationError

from inkmill.pipeline.errors import GenerationError, InputError, UpstreamFault

Shape = TypeVar("Shape", bound=BaseModel)
Upload = tuple[str, tuple[str, bytes, str]]  # A form's field, with its file's name, content and type.

_EVENTS = "text/event-stream"
_CONNECT_SECONDS = 5
_PROBE_SECONDS = 10
_MESSAGE_CHARACTERS = 1000
_BAD_INPUT = (400, 413, 415, 422)
_TIMED_OUT = 408  # This status is retried, like any other timeout.
_PROMPT_TOO_LONG = "but `max_sequence_length` is"  # vLLM-Omni reports this bad input as a 500.


class _Listed(BaseModel):
    id: str
    owned_by: JsonValue = None


class _Models(BaseModel):
    data: list[_Listed]


class Upstream:
    """One server, and the one model on it that a worker forwards to."""

    def __init__(
        self, url: str, model: str, *, api_key: str | None, timeout_seconds: float, max_reply_bytes: int
    ) -> None:
        self._url = url
        self._model = model
        self._api_key = api_key
        self._timeout_seconds = timeout_seconds
        self._max_reply_bytes = max_reply_bytes
        self._is_vllm = False
        self._lingering: set[asyncio.Task[None]] = set()
        headers = {"Accept-Encoding": "identity"}  # Compression would hide a reply's size.
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._http = httpx.AsyncClient(
            headers=headers,
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # A kept connection that the server has just closed would look like a cut reply.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=ssl.create_default_context(),
            trust_env=False,
        )

    @property
    def lingering(self) -> int:
        """How many calls the server is still working on, although their jobs no longer want them."""
        return len(self._lingering)

    async def obstacle(self) -> str | None:
        """Ask the server whether it can take a job now. Return None if it can, and otherwise the reason."""
        try:
            listing = self._http.build_request("GET", f"{self._url}/models")
            async with self._send(listing, _PROBE_SECONDS) as reply:
                models = (await reply.json(_Models)).data
            names = [model.id for model in models]
            self._is_vllm = any(model.owned_by == "vllm" for model in models)
            if self._model not in names:
                return f"The upstream serves {', '.join(names[:20]) or 'nothing'}, and not {self._model}."
            # vLLM still lists its model once its engine has died. A redirect or a 4xx means no such route.
            health = self._http.build_request("GET", self._url.removesuffix("/v1") + "/health")
            async with self._send(health, _PROBE_SECONDS, accepted=range(200, 500)):
                pass
        except (UpstreamFault, InputError, GenerationError) as error:
            return str(error)
        return None

    @asynccontextmanager
    async def post(
        self, path: str, fields: Mapping[str, JsonValue], uploads: Sequence[Upload] = ()
    ) -> AsyncIterator["Reply"]:
        """Send `model` and the fields that are not None: as JSON, or with `uploads` as a form."""
        given = {"model": self._model} | {name: value for name, value in fields.items() if value is not None}
        if uploads:
            form = {
                name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()
            }
            request = self._http.build_request("POST", self._url + path, data=form, files=uploads)
        else:
            request = self._http.build_request("POST", self._url + path, json=given)
        # vLLM-Omni goes on with an edit after its caller has hung up, unless the edit is streamed.
        lingers = self._is_vllm and path == "/images/edits" and not fields.get("stream")
        async with self._send(request, self._timeout_seconds, lingers=lingers) as reply:
            yield reply

    @asynccontextmanager
    async def _send(
        self,
        request: httpx.Request,
        seconds: float,
        accepted: Container[int] = range(200, 300),
        lingers: bool = False,
    ) -> AsyncIterator["Reply"]:
        try:
            async with asyncio.timeout(seconds):
                if lingers:
                    response = await self._send_and_stay(request)
                else:
                    response = await self._http.send(request, stream=True)
                try:
                    reply = Reply(response, self._max_reply_bytes, self._api_key)
                    if response.status_code not in accepted:
                        raise reply.complaint(response.status_code, await reply.read())
                    yield reply
                finally:
                    await response.aclose()
        except (httpx.ConnectError, httpx.ConnectTimeout):
            raise UpstreamFault(
                "The upstream cannot be reached.", code="upstream_away", tried=False
            ) from None
        except httpx.RequestError:
            raise cut_short() from None
        except TimeoutError:
            message = f"The upstream did not finish within {seconds:g} s."
            raise UpstreamFault(message, code="upstream_timeout") from None

    async def _send_and_stay(self, request: httpx.Request) -> httpx.Response:
        """Send a request, and stay connected if the job is canceled, to learn when the server is free."""
        sending = asyncio.create_task(self._http.send(request, stream=True))
        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:
            waiting = asyncio.create_task(self._outwait(sending))
            self._lingering.add(waiting)
            waiting.add_done_callback(self._lingering.discard)
            raise

    async def _outwait(self, sending: asyncio.Task[httpx.Response]) -> None:
        with suppress(httpx.HTTPError, TimeoutError):
            response = await asyncio.wait_for(sending, self._timeout_seconds)
            await response.aclose()


class Reply:
    """An answer that is still arriving. Each way to read it stops at the limit in bytes."""

    def __init__(self, response: httpx.Response, max_bytes: int, api_key: str | None) -> None:
        self._response = response
        self._max_bytes = max_bytes
        self._api_key = api_key

    @property
    def content_type(self) -> str:
        return self.header("content-type").lower()

    def header(self, name: str) -> str:
        return str(self._response.headers.get(name, ""))

    @property
    def is_stream(self) -> bool:
        return self.content_type.startswith(_EVENTS)

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self._chunks()])

    async def json(self, shape: type[Shape]) -> Shape:
        return self._parse(await self.read(), shape)

    async def events(self, shape: type[Shape]) -> AsyncIterator[Shape]:
        """Yield each server-sent event. A stream may stop early, so the caller must check for the last."""
        limited = httpx.Response(200, headers={"content-type": _EVENTS}, content=self._chunks())
        async for event in EventSource(limited).aiter_sse():
            if event.data.strip() not in ("", "[DONE]"):
                yield self._parse(event.data.encode(), shape)

    def complaint(self, status: int, body: bytes) -> Exception:
        """The error that a status stands for, in the upstream's own words."""
        said = _words(body)
        if self._api_key:
            said = said.replace(self._api_key, "[its key]")
        said = " ".join(said[:_MESSAGE_CHARACTERS].encode(errors="replace").decode().split())
        message = f"The upstream answered {status}: {said or 'no message'}"
        if status in _BAD_INPUT or _PROMPT_TOO_LONG in said:
            return InputError(message, code="upstream_refused")
        if 400 <= status < 500 and status != _TIMED_OUT:
            return GenerationError(message, code="upstream_refused")
        return UpstreamFault(message, code="upstream_error")

    async def _chunks(self) -> AsyncIterator[bytes]:
        async for chunk in self._response.aiter_raw():
            if self._response.num_bytes_downloaded > self._max_bytes:
                raise unusable(f"is over {self._max_bytes:,} bytes")
            yield chunk

    def _parse(self, data: bytes, shape: type[Shape]) -> Shape:
        try:
            # A stream has sent its 200 before it fails, so the real status travels in an event.
            error = _Failed.model_validate_json(data).error
            if error is not None:
                code = error.get("code") if isinstance(error, dict) else None
                raise self.complaint(code if isinstance(code, int) else 500, data)
            return shape.model_validate_json(data)
        except ValidationError:
            raise unusable("is not the JSON that was expected" if data else "is empty") from None


class _Failed(BaseModel):
    error: JsonValue = None


def _words(body: bytes) -> str:
    """The message in OpenAI's error shape or in FastAPI's, or else the body itself."""
    try:
        said = json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")
    while isinstance(said, dict) and (
        inner := said.get("error") or said.get("message") or said.get("detail")
    ):
        said = inner
    return said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)


def unusable(fault: str) -> UpstreamFault:
    """The error for a reply that cannot be used. `fault` ends the sentence "The upstream's reply ..."."""
    return UpstreamFault(f"The upstream's reply {fault}.", code="upstream_bad_reply")


def cut_short() -> UpstreamFault:
    """The error for a reply that ended before it was whole."""
    return UpstreamFault("The upstream's reply was cut short.", code="upstream_cut_short")


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise unusable("holds a file that is not valid base64") from None
