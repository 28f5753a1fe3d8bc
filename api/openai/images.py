"""/v1/images/generations, /v1/images/edits and /v1/images/variations."""

import asyncio
import base64
import io
import time
from functools import partial
from typing import Literal

import numpy as np
import pydantic_core
from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import BaseModel, Field

from inkmill.api.http.auth import authenticate
from inkmill.api.http.streaming import NOTHING, Events, EventStream, event
from inkmill.api.openai.call import Call, succeeded
from inkmill.api.openai.choice import candidates, first_able
from inkmill.api.openai.forms import Body, Fields, read_body
from inkmill.api.openai.replies import ImagesReply
from inkmill.api.openai.translation import (
    Served,
    Translation,
    flatten,
    start_from_first,
    take,
    take_pictures,
    translate,
)
from inkmill.api.service import service_of
from inkmill.infra.queue.job import Job, Output, Preview
from inkmill.pipeline.pictures.write import OutputFormat, write_picture

router = APIRouter(prefix="/v1/images")

_FORMATS: dict[object, OutputFormat] = {"png": "png", "webp": "webp", "jpeg": "jpeg"}
# The SDK's type for a completed event requires it. inkmill counts GPU-seconds, not tokens.
_NO_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
    "output_tokens": 0,
    "total_tokens": 0,
}


class Reply(BaseModel):
    """The fields that shape the answer. All others go to the model: see `input` in POST /v1/jobs."""

    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=10, description="How many previews a stream may carry.")


_SCHEMA = {"schema": Reply.model_json_schema() | {"additionalProperties": True}}
_EXAMPLE = {"example": {"prompt": "a red kite"}}


@router.post(
    "/generations",
    response_model=ImagesReply,
    openapi_extra={"requestBody": {"content": {"application/json": _SCHEMA | _EXAMPLE}}},
)
async def create_image(request: Request) -> Response:
    """Blocks until the job ends."""
    return await _answer(request, "image_generation")


@router.post(
    "/edits",
    response_model=ImagesReply,
    openapi_extra={"requestBody": {"content": {"multipart/form-data": _SCHEMA, "application/json": _SCHEMA}}},
)
async def create_image_edit(request: Request) -> Response:
    """The references are files named `image` or `image[]`, or `images: [{image_url}]`."""
    return await _answer(request, "image_edit")


@router.post(
    "/variations",
    response_model=ImagesReply,
    openapi_extra={"requestBody": {"content": {"multipart/form-data": _SCHEMA, "application/json": _SCHEMA}}},
)
async def create_image_variation(request: Request) -> Response:
    """The file named `image` is the job's `init_image`. `prompt` and `strength` are optional."""
    return await _answer(request, "image_variation")


async def _answer(request: Request, kind: str) -> Response:
    caller = await authenticate(request)
    body = await read_body(request)
    fields = flatten(body)
    reply = take(Reply, fields)
    service = service_of(request)
    models = candidates(service, fields, ["image"])
    translation = first_able(service, models, partial(_translate, fields, body, kind))
    if reply.partial_images and not reply.stream:
        translation.warnings.append("partial_images has no effect without stream.")
    call = await Call.start(request, caller, translation)
    del body, fields, translation  # the wait may be long, and they hold the caller's files
    if reply.stream:
        return EventStream(_events(call, kind, reply))
    job = await call.result()
    data = [await _image(call, job, output, reply) for output in job.outputs]
    answer = {"created": int(job.created), "data": data, "seed": job.outputs[0].seed}
    answer |= _describe(job, job.outputs[0])
    if (background := job.order.input.get("background")) in ("transparent", "opaque"):
        answer["background"] = background
    return Response(pydantic_core.to_json(answer), media_type="application/json")


def _translate(fields: Fields, body: Body, kind: str, model: Served) -> Translation:
    if "mask_mode" in model.usable and fields.keys() & {"mask", "mask_image"}:
        fields = {"mask_mode": "prefer_clear", **fields}  # In OpenAI's protocol, transparency marks the edit.
    if kind == "image_variation":
        fields = {"prompt": "", **fields}
        if pictures := take_pictures(fields):
            return translate(model, "image", fields | start_from_first(model, pictures), body)
    return translate(model, "image", fields, body, needs_image=kind != "image_generation")


async def _events(call: Call, kind: str, reply: Reply) -> Events:
    def announce(stage: str, job: Job, picture: Output | Preview, content: dict[str, object]) -> bytes:
        fixed = {"type": f"{kind}.{stage}", "created_at": int(time.time()), "quality": "auto"}
        background = {"background": job.order.input.get("background") or "auto"}
        return event(fixed | background | _describe(job, picture) | content, f"{kind}.{stage}")

    sent, wanted = 0, reply.partial_images
    async with call.holding():
        async for job, preview in call.service.jobs.follow(call.caller, call.job_id, previews=wanted > 0):
            # Spread evenly: two previews come after one third and two thirds of the steps.
            if preview and sent < wanted and preview.step * (wanted + 1) >= (sent + 1) * job.order.steps:
                content = {"b64_json": await asyncio.to_thread(_partial, job, preview)}
                yield announce("partial_image", job, preview, {**content, "partial_image_index": sent})
                sent += 1
            yield NOTHING
        for output in succeeded(job).outputs:
            image = await _image(call, job, output, reply)
            yield announce("completed", job, output, {**image, "usage": _NO_USAGE})


def _describe(job: Job, picture: Output | Preview) -> dict[str, object]:
    return {
        "model": job.model,
        "size": f"{picture.width}x{picture.height}",
        "output_format": _format(job),
        "job_id": job.id,
        "warnings": job.order.warnings,
    }


async def _image(call: Call, job: Job, output: Output, reply: Reply) -> dict[str, object]:
    details: dict[str, object] = {**output.details, "seed": output.seed}
    if reply.response_format == "url":
        url = call.service.view(job, call.caller.base_url).output[job.outputs.index(output)].url
        return details | {"url": url}
    return details | {"b64_json": base64.b64encode(await call.service.read(output)).decode()}


def _format(job: Job) -> OutputFormat:
    return _FORMATS.get(job.order.input.get("output_format"), "png")


def _partial(job: Job, preview: Preview) -> str:
    """Callers save a partial image under the format that they asked for."""
    pixels = np.asarray(Image.open(io.BytesIO(preview.data)).convert("RGBA"))
    seed = int(str(job.order.input.get("seed") or 0)) + preview.index
    return base64.b64encode(write_picture(pixels, _format(job), model=job.model, seed=seed).data).decode()
