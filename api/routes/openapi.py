"""The OpenAPI description: FastAPI's own, with the events and the served models' inputs."""

import copy
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from operator import or_
from typing import Any, Literal

from fastapi import APIRouter, FastAPI, Response
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema

from inkmill.api.models import Models
from inkmill.api.openai import replies
from inkmill.api.routes.events import ErrorEvent, PreviewEvent, ProgressEvent, ResultEvent, TextEvent
from inkmill.api.submit.request import JobRequest
from inkmill.api.views import GroupView, JobView, Moment

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"


class JobWebhook(BaseModel):
    """What a job's webhook receives, signed as Standard Webhooks specifies."""

    type: Literal["job.succeeded", "job.failed", "job.canceled"]
    timestamp: Moment = Field(description="When the job ended.")
    data: JobView


class GroupWebhook(BaseModel):
    """What a closed group's webhook receives, once all its jobs have ended."""

    type: Literal["group.ended"]
    timestamp: Moment = Field(description="When the group ended.")
    data: GroupView


_RECEIPT = {"description": "Any 2XX status means that it was received."}
webhooks = APIRouter(default_response_class=Response, responses={"default": _RECEIPT})


@webhooks.post("job")
def job_ended(body: JobWebhook) -> None: ...


@webhooks.post("group")
def group_ended(body: GroupWebhook) -> None: ...


# The data of each route's events. FastAPI cannot give one answer a second media type with a model of its own.
_EVENTS: Mapping[str, list[type[BaseModel]]] = {
    "/v1/jobs/{job_id}/events": [ProgressEvent, TextEvent, PreviewEvent, JobView, ResultEvent, ErrorEvent],
    "/v1/images/generations": [replies.PartialImageEvent, replies.CompletedImageEvent],
    "/v1/images/edits": [replies.PartialImageEvent, replies.CompletedImageEvent],
    "/v1/chat/completions": [replies.ChatChunk],
    "/v1/audio/speech": [replies.SpeechDeltaEvent, replies.SpeechDoneEvent],
}


def describer(app: FastAPI, models: Models) -> Callable[[], Json]:
    """Stands in for `app.openapi`. It describes afresh when a worker has brought another model."""
    describe = lru_cache(1)(lambda _names: _describe(app, models))
    return lambda: describe(tuple(models))


def _describe(app: FastAPI, models: Models) -> Json:
    description = copy.deepcopy(FastAPI.openapi(app))
    components = description["components"]
    components["schemas"] = _event_schemas() | components["schemas"] | _request_schemas(models)
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"key": []}]
    for path, events in _EVENTS.items():
        [operation] = description["paths"][path].values()
        references = [{"$ref": _REFERENCE.format(model=event.__name__)} for event in events]
        content = operation["responses"]["200"].setdefault("content", {})
        content["text/event-stream"] = {"schema": {"anyOf": references}}
    return description


def _request_schemas(models: Models) -> Json:
    inputs = reduce(or_, (model.input_type for model in models.values()))
    declared = create_model("JobRequest", __base__=JobRequest, input=(inputs, ...))
    request = declared.model_json_schema(ref_template=_REFERENCE)
    request["examples"] = [{"model": next(iter(models)), "input": {"prompt": "a red kite"}}]
    return _without_defaults(request.pop("$defs") | {"JobRequest": request})


def _without_defaults(schemas: Json) -> Json:
    """Generators such as openapi-typescript take a field that has a `default` for a required one."""
    for schema in schemas.values():
        for field in schema.get("properties", {}).values():
            default = field.pop("default", None)
            if default not in (None, []):
                field["description"] = f"{field.get('description', '')} Default: {default}.".strip()
    return schemas


def _event_schemas() -> Json:
    events = [event for listed in _EVENTS.values() for event in listed]
    _, schema = models_json_schema([(event, "serialization") for event in events], ref_template=_REFERENCE)
    return _without_defaults(schema["$defs"])
