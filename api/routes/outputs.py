"""A job's outputs through the API itself, for callers that cannot follow a link to the store."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from inkmill.api.http.auth import authenticate
from inkmill.api.http.streaming import while_connected
from inkmill.api.openai.call import Call
from inkmill.api.openai.speech import AudioStream
from inkmill.api.routes.jobs import LONGEST_WAIT_SECONDS
from inkmill.api.service import service_of
from inkmill.infra.errors import Conflict, NotFound
from inkmill.infra.queue.job import Status

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])


@router.get("/{job_id}/outputs/{index}", response_class=Response)
async def get_output(
    request: Request,
    job_id: str,
    index: Annotated[int, Path(ge=0)],
    wait: Annotated[float, Query(ge=0, allow_inf_nan=False, description="Seconds to wait for the job.")] = 0,
) -> Response:
    """One output's bytes."""
    caller = await authenticate(request)
    service = service_of(request)
    job = await while_connected(
        request.receive, service.wait(caller, job_id, min(wait, LONGEST_WAIT_SECONDS))
    )
    if job.status is not Status.SUCCEEDED:
        message = f"This job's status is {job.status}. Only one that has succeeded has outputs."
        raise Conflict(message, code="unusable_job")
    if index >= len(job.outputs):
        raise NotFound(f"This job's outputs are numbered from 0 to {len(job.outputs) - 1}.", param="index")
    return Response(await service.read(job.outputs[index]), media_type=job.outputs[index].content_type)


@router.get("/{job_id}/audio", response_class=Response)
async def listen_to_job(request: Request, job_id: str) -> Response:
    """The job's audio from its start, as it is made. Hanging up does not cancel the job."""
    caller = await authenticate(request)
    job = await service_of(request).get(caller, job_id)
    if job.order.input.get("output") != "audio":
        raise Conflict("This job makes no audio.", code="unusable_job")
    return AudioStream(Call(request, caller, job_id, resumable=True))
