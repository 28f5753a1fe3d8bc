"""The routes under /v1/jobs."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from inkmill.api.http.auth import Caller, authenticate
from inkmill.api.http.bodies import read_json
from inkmill.api.http.downloads import send_output
from inkmill.api.http.headers import LONGEST_WAIT_SECONDS, preferred_wait, read_idempotency_key
from inkmill.api.http.streaming import while_connected
from inkmill.api.openai.call import Call
from inkmill.api.openai.speech import AudioStream
from inkmill.api.routes.queries import WithDestinations, chosen_owner, refuse_unknown_parameters
from inkmill.api.service import service_of
from inkmill.api.submit.names import GroupName
from inkmill.api.views import JobPage, JobView, PlanView, as_response
from inkmill.infra.errors import Conflict, NotFound, Unavailable
from inkmill.infra.queue.job import Job, Status
from inkmill.infra.redis.keyspace import EVERYONE, scope

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])

# The body and these headers are read by hand: after the key has been checked, and faster than FastAPI would.
_BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/JobRequest"}}},
}
_HEADERS = [
    {"name": name, "in": "header", "schema": {"type": "string"}, "description": description}
    for name, description in {
        "Idempotency-Key": "Repeats the first answer's job. With another body, it gets 409.",
        "Prefer": "`wait=SECONDS` holds the answer until the job ends.",
    }.items()
]


@router.post(
    "", status_code=202, response_model=JobView, openapi_extra={"requestBody": _BODY, "parameters": _HEADERS}
)
async def submit_job(request: Request) -> Response:
    caller, service = await authenticate(request), service_of(request)
    wait_seconds, idempotency_key = preferred_wait(request), read_idempotency_key(request)
    job = await service.submissions.submit(caller, await read_json(request), idempotency_key=idempotency_key)
    return await _accepted(request, caller, job, wait_seconds)


@router.get("/{job_id}", response_model=JobView)
async def get_job(
    request: Request,
    job_id: str,
    wait: Annotated[
        float, Query(ge=0, allow_inf_nan=False, description="Hold the answer until the job ends, in seconds.")
    ] = 0,
) -> Response:
    caller, service = await authenticate(request), service_of(request)
    job = await service.jobs.get(caller, job_id)
    if not job.status.ended and (seconds := wait or preferred_wait(request)):
        seconds = min(seconds, LONGEST_WAIT_SECONDS)
        job = await while_connected(request.receive, service.jobs.wait(caller, job_id, seconds))
    return as_response(service.view(job, caller.base_url))


@router.get("", response_model=JobPage)
async def list_jobs(
    request: Request,
    status: Status | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Annotated[int | None, Query(ge=1, lt=2**53, description="The last page's `next`.")] = None,
    owner: Annotated[
        str | None, Query(description="For operators: a key's id or label, or `*` for all.")
    ] = None,
    group: GroupName | None = None,
    created_after: Annotated[
        datetime | None, Query(description="RFC 3339, or seconds since the epoch. With no zone, it is UTC.")
    ] = None,
) -> Response:
    """Newest first."""
    caller = await authenticate(request)
    service = service_of(request)
    refuse_unknown_parameters(request)
    if owner != EVERYONE or not caller.operator:
        owner = await chosen_owner(request, caller, owner)
    jobs, following = await service.queue.page(scope(owner, group), status, cursor, limit)
    if created_after:
        since = created_after.replace(tzinfo=created_after.tzinfo or UTC).timestamp()
        if jobs and jobs[-1].created <= since:
            following = None
        jobs = [job for job in jobs if job.created > since]
    views = [service.view(job, caller.base_url) for job in jobs]
    return as_response(JobPage(data=views, next=str(following) if following else None))


@router.post("/check", response_model=PlanView, openapi_extra={"requestBody": _BODY})
async def check_job(request: Request) -> Response:
    """Every check that submitting makes, files included, with nothing stored, queued or charged."""
    caller = await authenticate(request)
    return as_response(await service_of(request).submissions.check(caller, await read_json(request)))


@router.post("/{job_id}/cancel", response_model=JobView)
async def cancel_job(request: Request, job_id: str) -> Response:
    """A job that has ended stays as it is."""
    caller, service = await authenticate(request), service_of(request)
    return as_response(service.view(await service.jobs.cancel(caller, job_id), caller.base_url))


@router.post(
    "/{job_id}/retry", status_code=202, response_model=JobView, openapi_extra={"parameters": _HEADERS}
)
async def retry_job(request: Request, job_id: str) -> Response:
    """A new job with an ended one's request, seed and files."""
    caller = await authenticate(request)
    wait_seconds = preferred_wait(request)
    idempotency_key = read_idempotency_key(request)
    service = service_of(request)
    job = await service.submissions.retry(caller, await service.jobs.get(caller, job_id), idempotency_key)
    return await _accepted(request, caller, job, wait_seconds)


@router.post("/{job_id}/webhook", status_code=202, response_model=JobView)
async def resend_webhook(request: Request, job_id: str) -> Response:
    """Send an ended job's webhook again."""
    caller = await authenticate(request)
    service = service_of(request)
    return as_response(service.view(await service.jobs.resend_webhook(caller, job_id), caller.base_url), 202)


@router.delete("/{job_id}", status_code=204)
async def delete_job(request: Request, job_id: str, destinations: WithDestinations = False) -> Response:
    """Stop the job, and erase it with its inputs and outputs."""
    service = service_of(request)
    await service.jobs.get(await authenticate(request), job_id)
    refuse_unknown_parameters(request)
    await service.eraser.erase_job(job_id, destinations=destinations)
    return Response(status_code=204)


@router.get("/{job_id}/outputs/{index}", response_class=Response)
async def get_output(
    request: Request,
    job_id: str,
    index: Annotated[int, Path(ge=0)],
    wait: Annotated[float, Query(ge=0, allow_inf_nan=False, description="Seconds to wait for the job.")] = 0,
) -> Response:
    """One output's bytes, for callers that cannot follow a link to the store."""
    caller = await authenticate(request)
    service = service_of(request)
    job = await while_connected(
        request.receive, service.jobs.wait(caller, job_id, min(wait, LONGEST_WAIT_SECONDS))
    )
    if job.status is not Status.SUCCEEDED:
        message = f"This job's status is {job.status}. Only one that has succeeded has outputs."
        raise Conflict(message, code="unusable_job")
    if index >= len(job.outputs):
        raise NotFound(f"This job's outputs are numbered from 0 to {len(job.outputs) - 1}.", param="index")
    return await send_output(service.store, job.outputs[index])


@router.get("/{job_id}/audio", response_class=Response)
async def listen_to_job(request: Request, job_id: str) -> Response:
    """The job's audio from its start, as it is made. Hanging up does not cancel the job."""
    caller = await authenticate(request)
    job = await service_of(request).jobs.get(caller, job_id)
    if job.order.input.get("output") != "audio":
        raise Conflict("This job makes no audio.", code="unusable_job")
    await service_of(request).queue.listen(job_id)
    return AudioStream(Call(request, caller, job_id, resumable=True))


async def _accepted(request: Request, caller: Caller, job: Job, wait_seconds: float) -> Response:
    service = service_of(request)
    if wait_seconds:
        with suppress(Unavailable, NotFound):  # It was accepted, and the caller must learn its id.
            job = await while_connected(request.receive, service.jobs.wait(caller, job.id, wait_seconds))
    location = f"{request.scope.get('root_path', '')}/v1/jobs/{job.id}"
    return as_response(service.view(job, caller.base_url), 202, Location=location)
