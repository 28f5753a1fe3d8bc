"""/v1/chat/completions: pictures as vLLM-Omni serves them, and text as OpenAI does."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, JsonValue

from inkmill.api.http.auth import authenticate
from inkmill.api.http.streaming import NOTHING, Events, EventStream, event
from inkmill.api.openai.call import Call, succeeded
from inkmill.api.openai.choice import candidates, first_able
from inkmill.api.openai.forms import Body, Fields, read_body
from inkmill.api.openai.messages import Message, markdown, read_messages
from inkmill.api.openai.replies import ChatCompletion
from inkmill.api.openai.translation import REFERENCES, Served, Translation, flatten, take, translate
from inkmill.api.service import service_of
from inkmill.infra.errors import BadRequest, ServiceError
from inkmill.infra.queue.job import Job
from inkmill.pipeline.pictures.inline import data_url

router = APIRouter()

_KINDS = ("image", "text")
_SPELLINGS = {"max_completion_tokens": "max_tokens"}
_TEXT_ONLY_CLIENTS = ("ai-sdk", "litellm/")  # Vercel's AI SDK and LiteLLM fail on a list as content.
_CHUNK_CHARACTERS = 1 << 15  # aiohttp, which chat front ends read streams with, refuses much longer lines


class Chat(BaseModel):
    """`modalities: ["text"]` asks for an answer in words. Other fields go to the model."""

    messages: list[Message] = Field(min_length=1)
    modalities: list[str] | None = None
    stream: bool = False
    stream_options: dict[str, JsonValue] = {}
    content_format: Literal["parts", "markdown"] | None = None


_SCHEMA = {"type": "object", "description": Chat.__doc__}
_EXAMPLE = {"messages": [{"role": "user", "content": "a red kite"}]}
_BODY = {"content": {"application/json": {"schema": _SCHEMA, "example": _EXAMPLE}}}


@router.post("/v1/chat/completions", response_model=ChatCompletion, openapi_extra={"requestBody": _BODY})
async def create_chat_completion(request: Request) -> Response:
    """Answers with text, or with data URLs at `choices[0].message.content[i].image_url.url`."""
    call, chat, writes = await _start(request)
    if chat.stream:
        return EventStream(_chunks(call, writes, bool(chat.stream_options.get("include_usage"))))
    job = await call.result()
    message: dict[str, object] = {"role": "assistant", "content": job.written}
    if not writes:
        urls = await _data_urls(call, job)
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        if chat.content_format == "markdown":
            message["content"] = markdown(urls)
            message["images"] = [{**part, "index": index} for index, part in enumerate(parts)]
        else:
            message["content"] = parts
    if reasoning := job.detail("reasoning") or (not writes and job.written):
        message["reasoning_content"] = reasoning
    choice = {"message": message, "finish_reason": job.detail("finish_reason") or "stop"}
    completion = _completion(job, "chat.completion", choice) | _summary(job)
    return Response(pydantic_core.to_json(completion), media_type="application/json")


async def _start(request: Request) -> tuple[Call, Chat, bool]:
    caller, body = await authenticate(request), await read_body(request)
    fields = flatten(body)
    chat = take(Chat, fields)
    if any(name in request.headers.get("user-agent", "") for name in _TEXT_ONLY_CLIENTS):
        chat.content_format = chat.content_format or "markdown"
    service = service_of(request)
    models = candidates(service, fields, _KINDS)
    models = [model for model in models if set(model.makes) & set(chat.modalities or _KINDS)] or models
    translation = first_able(service, models, partial(_translate, chat, fields, body))
    chat.messages.clear()  # the wait may be long, and they hold the caller's files
    return await Call.start(request, caller, translation), chat, translation.input.get("output") == "text"


def _translate(chat: Chat, fields: Fields, body: Body, model: Served) -> Translation:
    kind = _kind(model, chat, fields)
    said, warnings = read_messages(chat.messages, model.usable, kind, bool(fields.keys() & REFERENCES))
    for name in said.keys() & fields.keys():
        raise BadRequest(f"{name} is given twice, since the messages give it. Leave it out.", param=name)
    translation = translate(model, kind, fields | said, body, _SPELLINGS)
    translation.warnings.extend(warnings)
    return translation


def _kind(model: Served, chat: Chat, fields: Fields) -> str:
    """Choose between image and text. Within `modalities`, `output` decides, or else the model's default."""
    possible = [kind for kind in model.makes if kind in _KINDS and kind in (chat.modalities or _KINDS)]
    if not possible:
        message = f"modalities should name what {model.name} answers with: {' or '.join(model.makes)}."
        raise BadRequest(
            message, param="modalities", code="cannot_write" if chat.modalities == ["text"] else None
        )
    return next((kind for kind in possible if kind == fields.get("output")), possible[0])


async def _chunks(call: Call, writes: bool, usage_apart: bool) -> Events:
    """A delta's content has to be text, so a stream carries its images as Markdown, which chat pages show."""

    def chunk(job: Job, delta: Mapping[str, object], finish_reason: JsonValue = None) -> bytes:
        body = _completion(job, "chat.completion.chunk", {"delta": delta, "finish_reason": finish_reason})
        return event(body | _summary(job) if finish_reason else body)

    def chunks(job: Job, name: str, text: str) -> bytes:
        starts = range(0, len(text), _CHUNK_CHARACTERS)
        return b"".join(chunk(job, {name: text[at : at + _CHUNK_CHARACTERS]}) for at in starts) or NOTHING

    sent = ""
    async with call.holding():
        yield chunk(
            await call.service.jobs.get(call.caller, call.job_id), {"role": "assistant", "content": ""}
        )
        async for job, _ in call.service.jobs.follow(call.caller, call.job_id):
            goes_on = job.written.startswith(sent)
            if writes and not goes_on:
                message = (
                    "The answer broke off, and its retry reads differently, so it cannot go on. Ask again."
                )
                raise ServiceError(message, code="stream_interrupted")
            news = job.written[len(sent) :] if goes_on else ""
            yield chunks(job, "content" if writes else "reasoning_content", news)
            sent += news
        succeeded(job)
        if not writes:
            yield chunks(job, "content", markdown(await _data_urls(call, job)))
    yield chunk(job, {}, job.detail("finish_reason") or "stop")
    if usage_apart:
        yield event(_completion(job, "chat.completion.chunk", {}) | _summary(job) | {"choices": []})
    yield b"data: [DONE]\n\n"


async def _data_urls(call: Call, job: Job) -> list[str]:
    return [data_url(await call.service.read(output), output.content_type) for output in job.outputs]


def _completion(job: Job, kind: str, choice: Mapping[str, object]) -> dict[str, object]:
    envelope = {"id": f"chatcmpl-{job.id}", "object": kind, "created": int(job.created), "model": job.model}
    return {**envelope, "choices": [{"index": 0, **choice}]}


def _summary(job: Job) -> dict[str, object]:
    usage = {name: int(str(job.detail(name) or 0)) for name in ("prompt_tokens", "completion_tokens")}
    return {
        "usage": usage | {"total_tokens": sum(usage.values())},
        "job_id": job.id,
        "seed": job.outputs[0].seed,
        "revised_prompt": job.detail("revised_prompt"),
        "warnings": job.order.warnings,
    }
