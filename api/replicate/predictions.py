"""Replicate's routes for predictions and their webhooks' secret."""

import time
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, JsonValue

from inkmill.api.http.auth import Caller, authenticate
from inkmill.api.http.bodies import read_json
from inkmill.api.http.downloads import send_output
from inkmill.api.http.headers import preferred_wait, read_idempotency_key
from inkmill.api.http.links import ANY_SITE, link_holder
from inkmill.api.http.streaming import while_connected
from inkmill.api.openai.translation import Served
from inkmill.api.replicate.inputs import translate_input
from inkmill.api.replicate.models import find_model, find_version
from inkmill.api.replicate.routing import PREFIX, new_router
from inkmill.api.replicate.views import MARK, as_output, marked, output_path, view_prediction
from inkmill.api.service import Service, service_of
from inkmill.infra.errors import BadRequest, NotFound, Unavailable
from inkmill.infra.queue.job import Job
from inkmill.pipeline.pictures.inline import data_url
from inkmill.pipeline.validation import validate

router = new_router()

_PAGE = 100
# The share of a wait that is used. The Python client hangs up half a second after the time that it asked for.
_SPARE_SHARE = 0.9


class PredictionRequest(BaseModel, extra="forbid"):
    version: str | None = None
    input: dict[str, JsonValue]
    webhook: str | None = None
    webhook_completed: str | None = None  # an older name for `webhook`
    webhook_events_filter: list[Literal["start", "output", "logs", "completed"]] = []
    stream: bool = False


@router.post("/predictions")
async def create_prediction(request: Request) -> Response:
    return await _create(request, None)


@router.post("/models/{owner}/{name}/predictions")
@router.post("/deployments/{owner}/{name}/predictions")
async def create_prediction_of_model(request: Request, owner: str, name: str) -> Response:
    return await _create(request, f"{owner}/{name}")


@router.get("/predictions")
async def list_predictions(
    request: Request, cursor: Annotated[int | None, Query(ge=1, lt=2**53)] = None
) -> dict[str, object]:
    caller = await authenticate(request)
    service = service_of(request)
    jobs, following = await service.queue.page(caller.owner, None, cursor, _PAGE)
    return {
        "previous": None,
        "next": f"{caller.base_url}{PREFIX}/predictions?cursor={following}" if following else None,
        "results": [view_prediction(service, job, caller.base_url) for job in jobs],
    }


@router.get("/predictions/{job_id}")
async def get_prediction(request: Request, job_id: str) -> Response:
    caller = await authenticate(request)
    service = service_of(request)
    return JSONResponse(await _view(service, caller, await service.jobs.get(caller, job_id)))


@router.post("/predictions/{job_id}/cancel")
async def cancel_prediction(request: Request, job_id: str) -> Response:
    caller = await authenticate(request)
    service = service_of(request)
    return JSONResponse(await _view(service, caller, await service.jobs.cancel(caller, job_id)))


@router.get("/predictions/{job_id}/output/{file_name}")
async def get_prediction_output(request: Request, job_id: str, file_name: str) -> Response:
    service = service_of(request)
    job = await service.jobs.get(link_holder(request, service.links, output_path(job_id, file_name)), job_id)
    index = int(file_name.partition(".")[0])
    if index >= len(job.outputs):
        raise NotFound("This file has expired or was erased.", code="output_expired")
    return await send_output(service.store, job.outputs[index], ANY_SITE)


@router.get("/webhooks/default/secret")
async def get_default_webhook_secret(request: Request) -> dict[str, str]:
    caller = await authenticate(request)
    return {"key": await service_of(request).authenticator.webhook_secret(caller.owner)}


async def _create(request: Request, asked_model: str | None) -> Response:
    caller = await authenticate(request)
    service = service_of(request)
    wait_seconds = preferred_wait(request)
    deadline = time.monotonic() + wait_seconds * _SPARE_SHARE
    job = await _submit(request, caller, asked_model, waits=wait_seconds > 0)
    if wait_seconds:
        with suppress(Unavailable, NotFound):  # It was accepted, and the caller must learn its id.
            waiting = service.jobs.wait(caller, job.id, deadline - time.monotonic())
            job = await while_connected(request.receive, waiting)
    prediction = await _view(service, caller, job)
    if not job.status.ended:  # `run` takes any other status in this answer for the end.
        prediction["status"] = "starting"
    return JSONResponse(prediction, 201)


async def _submit(request: Request, caller: Caller, asked_model: str | None, *, waits: bool) -> Job:
    service = service_of(request)
    body = validate(PredictionRequest, await read_json(request))
    warnings: list[str] = []
    if asked_model:
        name = find_model(service, asked_model)
    elif body.version:
        name = find_version(service, body.version, warnings)
    else:
        raise BadRequest("version is required.", param="version", code="missing_field")
    if set(body.webhook_events_filter) - {"completed"}:
        warnings.append("The webhook is sent once, when the prediction has ended.")
    translation = translate_input(Served(name, service.models[name].input_type), body.input)
    mark: JsonValue = {"model": asked_model or name, "waits": waits}
    if lost := sorted(translation.job.keys() & {"metadata", "webhook"}):
        warnings.append(f"In a prediction's input, there is no place for {' or '.join(lost)}.")
    job: JsonValue = {
        **translation.job,
        "webhook": body.webhook or body.webhook_completed,
        "metadata": {MARK: mark},
    }
    return await service.submissions.submit(
        caller, job, idempotency_key=read_idempotency_key(request), warnings=warnings + translation.warnings
    )


async def _view(service: Service, caller: Caller, job: Job) -> dict[str, object]:
    """`run` makes a readable file only of an https or a data URL. So over plain http it gets data URLs."""
    prediction = view_prediction(service, job, caller.base_url)
    if prediction["output"] and marked(job, "waits") and not caller.base_url.startswith("https:"):
        with suppress(Unavailable, NotFound):
            urls = [data_url(await service.read(output), output.content_type) for output in job.outputs]
            prediction["output"] = as_output(job, urls)
    return prediction
