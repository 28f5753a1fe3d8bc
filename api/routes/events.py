"""Watching a job. Every event holds the whole of its state, so a stream can be joined at any time."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from inkmill.api.http.auth import Caller, authenticate
from inkmill.api.http.links import ANY_SITE, events_path, link_holder
from inkmill.api.http.streaming import NOTHING, Events, EventStream, event
from inkmill.api.service import Service, service_of
from inkmill.api.views import ErrorView, OutputView, ProgressView
from inkmill.infra.queue.job import Failure, Job, Status
from inkmill.pipeline.pictures.inline import data_url

router = APIRouter(tags=["Jobs"])

_ABOUT_THE_PROMPT = ("revised_prompt", "reasoning")


class ProgressEvent(BaseModel):
    """The event `progress`. Its fields are the job's."""

    id: str
    status: Status
    queue_position: int | None
    eta_seconds: float | None
    waiting_for_worker: bool
    model_not_loaded: bool
    waiting_for_model: bool
    progress: ProgressView
    attempts: int
    step: int
    steps: int


class TextEvent(BaseModel):
    """The event `text`."""

    text: str = Field(description="All that has been written so far.")
    delta: str
    restarted: bool = Field(description="A retry has written something else, so `delta` replaces the text.")


class PreviewEvent(BaseModel):
    """The event `preview`: a small guess at one output."""

    url: str = Field(description="A data URL.")
    content_type: str
    width: int
    height: int
    index: int
    step: int


class ResultEvent(BaseModel):
    """The event `done` for the holder of an `events_url`, who may see nothing of the request."""

    id: str
    status: Status
    error: Failure | None
    warnings: list[str]
    output: list[OutputView]


class ErrorEvent(ErrorView):
    """The event `error`, which ends a stream that cannot go on."""

    status: int


@router.get("/v1/jobs/{job_id}/events", response_class=EventStream)
async def watch_job(
    request: Request,
    job_id: str,
    previews: Annotated[bool, Query(description="With `false`, the worker makes none for you.")] = True,
) -> EventStream:
    """Server-sent events: `progress`, `text` and `preview` as they change, then `done` with the job.

    A job's `events_url` is this route with a signature, which needs no key and shows only the result.
    """
    service = service_of(request)
    by_link = "signature" in request.query_params
    if by_link:
        caller = link_holder(request, service.links, events_path(job_id))
    else:
        caller = await authenticate(request)
    await service.jobs.get(caller, job_id)  # so that a missing job is a 404, and not an event
    events = _events(service, caller, job_id, previews, by_link)
    return EventStream(events, headers=ANY_SITE if by_link else None)


async def _events(service: Service, caller: Caller, job_id: str, previews: bool, by_link: bool) -> Events:
    last = None
    text = ""
    async for job, preview in service.jobs.follow(caller, job_id, previews=previews):
        if by_link:
            job = _without_request(job)
        view = service.view(job, caller.base_url)
        progress = ProgressEvent(**dict(view), **dict(view.progress))
        yield NOTHING if progress == last else event(progress, "progress")
        last = progress
        if job.written != text:
            restarted = not job.written.startswith(text)
            delta = job.written.removeprefix(text)
            text = job.written
            yield event(TextEvent(text=text, delta=delta, restarted=restarted), "text")
        if preview:
            url = data_url(preview.data, preview.content_type)
            yield event(PreviewEvent(**dict(preview), url=url), "preview")
        if job.status.ended:
            yield event(ResultEvent(**dict(view)) if by_link else view, "done")


def _without_request(job: Job) -> Job:
    """An output's key would show the destination, and what a model wrote before drawing, the prompt."""
    outputs = []
    for output in job.outputs:
        details = {name: value for name, value in output.details.items() if name not in _ABOUT_THE_PROMPT}
        outputs.append(output.model_copy(update={"details": details}))
    answer = job.text if job.order.input.get("output") == "text" else ""
    return job.model_copy(update={"outputs": outputs, "text": answer, "placed": []})
