"""Puts the routes together, and describes them."""

from collections import Counter
from functools import reduce
from importlib.metadata import version
from operator import or_
from typing import Any

from fastapi import FastAPI
from pydantic import create_model

from inkmill.api import about, console, events, files, jobs, openai
from inkmill.api.intake import JobRequest
from inkmill.api.middleware import EXPECTED, RequestMiddleware, answer_error
from inkmill.api.service import Service
from inkmill.api.views import ErrorView


class App(FastAPI):
    _described: object = None  # the models in `openapi_schema`, which a worker may have added to

    def openapi(self) -> dict[str, Any]:
        """FastAPI's description, with the body and the key that the routes read by hand."""
        self.openapi_schema = self.openapi_schema if self._described is self.state.service.models else None
        if self.openapi_schema:
            return self.openapi_schema
        self._described = self.state.service.models
        inputs = reduce(or_, (model.input_type for model in self.state.service.models.values()))
        declared = create_model("JobRequest", __base__=JobRequest, input=(inputs, ...))
        request = declared.model_json_schema(ref_template="#/components/schemas/{model}")
        description = super().openapi()
        description["components"]["schemas"] |= request.pop("$defs") | {"JobRequest": request}
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
        return description


def create_app(service: Service) -> FastAPI:
    app = App(
        title="inkmill",
        version=version("inkmill"),
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        responses={status: {"model": ErrorView} for status in ("4XX", "5XX")},
    )
    app.state.service, app.state.answers, app.state.store_read = service, Counter(), None
    app.add_middleware(RequestMiddleware, service.settings.max_body_bytes, app.state.answers)
    for kind in EXPECTED:
        app.add_exception_handler(kind, answer_error)
    app.include_router(jobs.router)
    app.include_router(events.router)
    app.include_router(openai.router)
    app.include_router(console.router)
    app.include_router(about.router)
    app.include_router(files.router)
    return app
