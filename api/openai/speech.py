"""/v1/audio/speech."""

import base64
import hashlib
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from inkmill.api.http.auth import authenticate
from inkmill.api.http.downloads import open_file, send_output
from inkmill.api.http.streaming import NOTHING, UNBUFFERED, Events, EventStream, event, while_connected
from inkmill.api.openai.call import Call, succeeded
from inkmill.api.openai.choice import candidates, first_able
from inkmill.api.openai.forms import Body, Fields, read_body
from inkmill.api.openai.translation import Served, Translation, flatten, take, translate
from inkmill.api.service import service_of
from inkmill.api.submit.names import format_of
from inkmill.api.views import warnings_of
from inkmill.infra.errors import ServiceError
from inkmill.pipeline.audio.formats import MOST_HEADER_BYTES, without_lengths
from inkmill.pipeline.family import clones

log = logging.getLogger(__name__)
router = APIRouter()

_SPELLINGS = {"input": "prompt", "response_format": "output_format"}
_EVENT_BYTES = 24_000  # as base64, a line that stream readers accept
_NO_USAGE = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


class Reply(BaseModel):
    """`input` is the text and `response_format` the file's format. Other fields go to the model."""

    stream_format: Literal["audio", "sse"] | None = None
    stream: bool | None = Field(None, description="`true` means `sse`, and `false` waits for the whole file.")


_SCHEMA = {"schema": Reply.model_json_schema() | {"additionalProperties": True}}
_EXAMPLE = {"example": {"input": "Good morning."}}
_AUDIO = {"audio/*": {"schema": {"type": "string", "format": "binary"}}}


@router.post(
    "/v1/audio/speech",
    response_class=Response,
    responses={200: {"content": _AUDIO}},
    openapi_extra={"requestBody": {"content": {"application/json": _SCHEMA | _EXAMPLE}}},
)
async def create_speech(request: Request) -> Response:
    """Answers with the audio as it is made. `X-Job-Id` names the job, which keeps the whole file."""
    caller, body = await authenticate(request), await read_body(request)
    fields = flatten(body)
    reply = take(Reply, fields)
    if isinstance(voice := fields.get("voice"), dict) and voice.keys() == {"id"}:
        fields["voice"] = voice["id"]
    service = service_of(request)
    models = candidates(service, fields, ["audio"])
    voice = fields.get("voice") or fields.get("speaker")
    if len(models) > 1 and isinstance(voice, str):
        # A model that clones takes any name, so it comes first only for a voice that the caller keeps.
        is_kept = await service.voices.find(caller.owner, voice) is not None
        models.sort(key=lambda model: clones(service.models[model.name]) != is_kept)
    translation = first_able(service, models, partial(_translate, fields=fields, body=body))
    wants_events = reply.stream_format == "sse" or bool(reply.stream and not reply.stream_format)
    # A stream that broke off could not say why. So an SDK's retry waits for the whole file, or for the cause.
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    is_streamed = wants_events or (not is_retry and bool(reply.stream_format or reply.stream is None))
    call = await Call.start(request, caller, translation, listened=is_streamed)
    del body, fields, translation  # the wait may be long, and they hold the caller's reference audio
    if wants_events:
        return EventStream(_events(call))
    if is_streamed:
        return AudioStream(call)
    output = (await call.result()).outputs[0]
    return await send_output(service.store, output, {"x-job-id": call.job_id})


def _translate(model: Served, fields: Fields, body: Body) -> Translation:
    """The route's default is MP3, as at OpenAI, unless a destination's name says otherwise."""
    translation = translate(model, "audio", fields, body, _SPELLINGS)
    if "mp3" in model.choices("output_format") and not format_of(str(fields.get("destination", ""))):
        translation.input.setdefault("output_format", "mp3")
    return translation


class Heard:
    """What one listener has had. A retry starts from the top, and may go on only if it sounds the same."""

    def __init__(self) -> None:
        self._count = 0
        self._digest = hashlib.sha256().digest()  # of all that was heard after the opening
        self._opening = b""
        self.rewind()

    def rewind(self) -> None:
        """Begin on another attempt's audio, or on the stored file."""
        self._position = 0
        self._hash = hashlib.sha256()
        self._new_opening = b""

    def news(self, data: bytes) -> bytes:
        """The unheard part of the next piece."""
        repeated = self._count - self._position
        self._take(data[:repeated])
        if self._position < self._count:
            return b""
        same_opening = without_lengths(self._new_opening) == without_lengths(self._opening)
        if self._hash.digest() != self._digest or not same_opening:
            raise _interrupted()
        self._take(data[repeated:])
        self._count = self._position
        self._digest = self._hash.digest()
        self._opening = self._new_opening
        return data[repeated:]

    def finish(self) -> None:
        if self._position < self._count:
            raise _interrupted()

    def _take(self, data: bytes) -> None:
        room = MOST_HEADER_BYTES - len(self._new_opening)
        self._new_opening += data[:room]
        self._hash.update(data[room:])
        self._position += len(data)


def _interrupted() -> ServiceError:
    message = "The audio broke off, and its retry sounds different, so it cannot go on. Ask again."
    return ServiceError(message, code="stream_interrupted")


async def _listen(call: Call) -> AsyncGenerator[tuple[str, bytes], None]:
    """The content type and the next bytes, of which there are often none."""
    service, heard = call.service, Heard()
    token = ""
    async with call.holding():
        async for job, data in service.jobs.listen(call.caller, call.job_id):
            if job.token != token:
                token = job.token
                heard.rewind()
            yield job.playing or "", heard.news(data)
        output = succeeded(job).outputs[0]
        heard.rewind()
        async for piece in await open_file(service.store, output.key):
            yield output.content_type, heard.news(piece)
        heard.finish()


async def _events(call: Call) -> Events:
    async with aclosing(_listen(call)) as audio:
        async for _, data in audio:
            yield NOTHING
            for start in range(0, len(data), _EVENT_BYTES):
                piece = base64.b64encode(data[start : start + _EVENT_BYTES]).decode()
                yield event({"type": "speech.audio.delta", "audio": piece}, "speech.audio.delta")
    warnings = warnings_of(await call.service.jobs.get(call.caller, call.job_id))
    done = {"type": "speech.audio.done", "usage": _NO_USAGE, "job_id": call.job_id, "warnings": warnings}
    yield event(done, "speech.audio.done")


class AudioStream(Response):
    """Holds the status back until there is audio. After that, a failure can only be told by hanging up."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self._pour(send))
        except ServiceError as error:
            if not self._begun:
                raise
            log.warning("A stream of audio broke off", extra={"job": self._call.job_id, "code": error.code})
        else:
            await send({"type": "http.response.body"})

    async def _pour(self, send: Send) -> None:
        async with aclosing(_listen(self._call)) as audio:
            async for content_type, data in audio:
                if data and not self._begun:
                    self._begun = True
                    headers = [
                        (b"content-type", content_type.encode()),
                        (b"x-job-id", self._call.job_id.encode()),
                    ]
                    await send(
                        {"type": "http.response.start", "status": 200, "headers": headers + UNBUFFERED}
                    )
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
