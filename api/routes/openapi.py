"""The OpenAPI description: FastAPI's own, with the bodies, events and webhooks that it cannot see."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema

from inkmill.api.openai import replies
from inkmill.api.routes.events import ErrorEvent, PreviewEvent, ProgressEvent, TextEvent
from inkmill.api.service import Service
from inkmill.api.submit.request import JobRequest
from inkmill.api.views import GroupView, JobView, Moment

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"
_EXAMPLE_PROMPT = "a red kite"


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


_JSON = "application/json"
_EVENTS = "text/event-stream"
_IMAGES: Json = {
    _JSON: [replies.ImagesReply],
    _EVENTS: [replies.PartialImageEvent, replies.CompletedImageEvent],
}
# The answers of the routes that write their own. For a stream, these are the types of its events' data.
_ANSWERS: Mapping[str, Mapping[str, list[Any]]] = {
    "/v1/jobs/{job_id}/events": {_EVENTS: [ProgressEvent, TextEvent, PreviewEvent, JobView, ErrorEvent]},
    "/v1/images/generations": _IMAGES,
    "/v1/images/edits": _IMAGES,
    "/v1/chat/completions": {_JSON: [replies.ChatCompletion], _EVENTS: [replies.ChatChunk]},
    "/v1/audio/speech": {"audio/*": [], _EVENTS: [replies.SpeechDeltaEvent, replies.SpeechDoneEvent]},
}
_WEBHOOKS: Mapping[str, type[BaseModel]] = {"job": JobWebhook, "group": GroupWebhook}
_EXAMPLES: Mapping[str, Json] = {
    "/v1/images/generations": {"prompt": _EXAMPLE_PROMPT},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": _EXAMPLE_PROMPT}]},
    "/v1/audio/speech": {"input": "Good morning."},
}


class Description:
    """Stands in for `app.openapi`. It is made afresh when a worker has brought another model."""

    def __init__(self, app: FastAPI, service: Service) -> None:
        self._app = app
        self._service = service
        self._described: object = None
        self._description: Json = {}

    def __call__(self) -> Json:
        if self._described is not self._service.models.data:
            self._description = self._describe()
            self._described = self._service.models.data
        return self._description

    def _describe(self) -> Json:
        description = get_openapi(title=self._app.title, version=self._app.version, routes=self._app.routes)
        components = description["components"]
        components["schemas"] = _answer_schemas() | components["schemas"] | _request_schemas(self._service)
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
        description["webhooks"] = {name: _webhook(body) for name, body in _WEBHOOKS.items()}
        for path, answers in _ANSWERS.items():
            [operation] = description["paths"][path].values()
            operation["responses"]["200"]["content"] = {
                media_type: {"schema": _one_of(types)} for media_type, types in answers.items()
            }
        for path, example in _EXAMPLES.items():
            description["paths"][path]["post"]["requestBody"]["content"][_JSON]["example"] = example
        return description


def _request_schemas(service: Service) -> Json:
    inputs = reduce(or_, (model.input_type for model in service.models.values()))
    declared = create_model("JobRequest", __base__=JobRequest, input=(inputs, ...))
    request = declared.model_json_schema(ref_template=_REFERENCE)
    request["examples"] = [{"model": next(iter(service.models)), "input": {"prompt": _EXAMPLE_PROMPT}}]
    return _without_defaults(request.pop("$defs") | {"JobRequest": request})


def _without_defaults(schemas: Json) -> Json:
    """Generators such as openapi-typescript take a field that has a `default` for a required one."""
    for schema in schemas.values():
        for field in schema.get("properties", {}).values():
            default = field.pop("default", None)
            if default not in (None, []):
                field["description"] = f"{field.get('description', '')} Default: {default}.".strip()
    return schemas


def _answer_schemas() -> Json:
    types = [each for answers in _ANSWERS.values() for listed in answers.values() for each in listed]
    types += _WEBHOOKS.values()
    _, schema = models_json_schema([(each, "serialization") for each in types], ref_template=_REFERENCE)
    return _without_defaults(schema["$defs"])


def _one_of(types: list[type[BaseModel]]) -> Json:
    references = [{"$ref": _REFERENCE.format(model=each.__name__)} for each in types]
    if not references:
        return {"type": "string", "format": "binary"}
    return references[0] if len(references) == 1 else {"anyOf": references}


def _webhook(body: type[BaseModel]) -> Json:
    request = {"required": True, "content": {_JSON: {"schema": _one_of([body])}}}
    return {"post": {"requestBody": request, "responses": {"2XX": {"description": "It was received."}}}}
