"""The JSON that callers see."""

from collections.abc import Callable, Container
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import Response
from pydantic import BaseModel, Field, JsonValue, PlainSerializer, WithJsonSchema

from inkmill.infra.queue.fleet import ModelCard, WorkerReport
from inkmill.infra.queue.groups import Group
from inkmill.infra.queue.job import Delivery, Failure, Job, Output, Priority, Run, Status


def rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


Moment = Annotated[
    float,
    PlainSerializer(rfc3339, return_type=str),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class ProgressView(BaseModel):
    step: int = Field(description="With several outputs, their average.")
    steps: int


class OutputView(BaseModel, extra="allow"):
    """A model may add fields, such as `revised_prompt`, or a text answer's `text` and `finish_reason`."""

    url: str | None = Field(description="Needs no key, and is signed afresh on each read. Null once expired.")
    key: str = Field(description="Its place in the store.")
    content_type: str
    width: int | None = Field(description="Null, like `height`, where it is not a picture.")
    height: int | None
    seed: int
    bytes: int
    sha256: str


class MaskView(BaseModel):
    mode: str = Field(description="The `mask_mode` in which it was read.")
    share: float = Field(description="Of the picture, that it marks.")


class WebhookView(BaseModel):
    status: Literal["pending", "delivered", "failed"]
    attempts: int
    last_status_code: int | None
    last_error: str | None
    last_attempt_at: Moment | None
    next_attempt_at: Moment | None


class JobView(BaseModel):
    id: str
    status: Status
    owner: str = Field(description="The id of the key that submitted it.")
    model: str
    priority: Priority
    group: str | None
    destination: str | None
    input: dict[str, JsonValue] = Field(description="Every default filled in, and files as short references.")
    warnings: list[str]
    queue_position: int | None = Field(description="How many waiting jobs go before it; 0 is next.")
    eta_seconds: float | None = Field(description="Until it ends. Null while it waits for a worker.")
    waiting_for_worker: bool = Field(description="It is queued, and no worker of its model is ready.")
    model_not_loaded: bool = Field(description="It waits for a worker, and all failed to load its model.")
    waiting_for_model: bool = Field(description="A worker has it, but other models fill that device for now.")
    waiting_for_jobs: list[str] = Field(description="The unfinished jobs whose outputs it needs.")
    progress: ProgressView
    output: list[OutputView] = Field(description="Empty unless it has succeeded.")
    text: str | None = Field(description="All that the model has written so far: an answer, or a rewrite.")
    revised_prompt: str | None = Field(description="The prompt that was drawn, if the model rewrote it.")
    mask: MaskView | None = Field(description="How its mask was read, once it has made an output.")
    error: Failure | None
    attempts: int
    created_at: Moment
    started_at: Moment | None
    finished_at: Moment | None
    deadline_at: Moment | None
    timings: dict[str, float]
    metadata: dict[str, JsonValue]
    gpu_seconds: float = Field(description="Of all its attempts, however it ended. Usage adds these up.")
    run: Run | None
    webhook: WebhookView | None
    events_url: str = Field(description="Its events, with no key. It expires as an output's `url` does.")


class GroupView(BaseModel):
    name: str
    owner: str
    closed: bool = Field(description="No more jobs may join.")
    ended: bool = Field(description="It is closed, and all its jobs have ended.")
    counts: dict[Status, int] = Field(description="Its jobs by status, with those that were erased.")
    created_at: Moment
    ended_at: Moment | None
    webhook: WebhookView | None


class JobPage(BaseModel):
    data: list[JobView]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class PlanView(BaseModel):
    model: str
    input: dict[str, JsonValue]
    warnings: list[str]


class ModelView(BaseModel, extra="allow"):
    """A model may add fields, such as `writes` and the names of its `loras`."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "inkmill"
    default: bool = Field(description="Whether a job that names no model gets this one.")
    family: str
    description: str
    input_schema: dict[str, JsonValue]
    card: ModelCard | None = Field(description="What its latest worker measured.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelView]


class LoadView(BaseModel):
    queued: int
    running: int
    ready_workers: int
    backlog_seconds: float
    arriving_seconds_per_second: float
    desired_workers: int
    counted_with: str | None = Field(None, description="The model whose `desired_workers` covers this one.")


class FleetView(BaseModel):
    workers: list[WorkerReport]
    models: dict[str, LoadView]


class ErrorView(BaseModel):
    error: Failure


def as_response(view: BaseModel, status: int = 200, **headers: str) -> Response:
    return Response(view.model_dump_json(), status, headers, "application/json")


def warnings_of(job: Job) -> list[str]:
    """The warnings about a job's request, followed by those that came with its outputs."""
    if any(output.details.get("truncated") for output in job.outputs):
        return [*job.order.warnings, "The speech reached max_new_tokens, and was cut short."]
    return job.order.warnings


def view_job(
    job: Job, view_output: Callable[[Output], OutputView], events_url: str, failed_models: Container[str]
) -> JobView:
    order, succeeded = job.order, job.status is Status.SUCCEEDED
    gpu_seconds = round(job.gpu_seconds, 4)
    spans = {
        "queue_seconds": (job.created, job.started),
        "run_seconds": (job.started, job.finished),
        "total_seconds": (job.created, job.finished),
    }
    timings = {name: end - start for name, (start, end) in spans.items() if start and end}
    run = None
    if job.run:
        timings |= job.run.timings
        run = Run(**job.run.model_dump(exclude={"timings"}) | {"gpu_seconds": gpu_seconds})
    return JobView(
        id=job.id,
        status=job.status,
        owner=job.owner,
        model=job.model,
        priority=job.priority,
        group=job.group,
        destination=order.destination,
        input=order.input,
        warnings=warnings_of(job),
        queue_position=job.position,
        eta_seconds=None if job.eta_seconds is None else round(max(job.eta_seconds, 0), 3),
        waiting_for_worker=job.waiting_for_worker,
        model_not_loaded=job.waiting_for_worker and job.model in failed_models,
        waiting_for_model=job.waiting_for_model,
        waiting_for_jobs=[] if job.status.ended else job.blocked,
        progress=ProgressView(step=order.steps if succeeded else job.step, steps=order.steps),
        output=[view_output(output) for output in job.outputs if succeeded],
        text=job.written or None,
        revised_prompt=str(job.detail("revised_prompt") or "") or None,
        mask=MaskView.model_validate(job.detail("mask")) if job.detail("mask") else None,
        error=job.error,
        attempts=job.attempts,
        created_at=job.created,
        started_at=job.started,
        finished_at=job.finished,
        deadline_at=job.deadline,
        timings={name: round(seconds, 4) for name, seconds in timings.items()},
        metadata=order.metadata,
        gpu_seconds=gpu_seconds,
        run=run,
        webhook=WebhookView(**dict(job.delivery or Delivery())) if order.webhook else None,
        events_url=events_url,
    )


def view_group(group: Group) -> GroupView:
    return GroupView(
        name=group.name,
        owner=group.owner,
        closed=group.closed is not None,
        ended=group.finished is not None,
        counts={status: group.counts[status] for status in Status},
        created_at=group.created,
        ended_at=group.finished,
        webhook=WebhookView(**dict(group.delivery or Delivery())) if group.webhook else None,
    )
