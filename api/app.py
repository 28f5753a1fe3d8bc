"""Puts the routes together."""

from collections import Counter
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline

from inkmill.api import console, openai, replicate
from inkmill.api.http.middleware import EXPECTED, RequestMiddleware, answer_error
from inkmill.api.routes import captions, events, files, groups, health, jobs, keys, loras, models, usage
from inkmill.api.routes.openapi import describer, webhooks
from inkmill.api.service import Service
from inkmill.api.views import ErrorView
from inkmill.infra.settings.section import comma_separated


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(
        title="inkmill",
        version=version("inkmill"),
        redoc_url=None,
        webhooks=webhooks,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},  # or the page would send our address to swagger.io
        generate_unique_id_function=lambda route: route.name,
        responses={status: {"model": ErrorView} for status in ("4XX", "5XX")},
    )
    app.openapi = describer(app, service.models)  # type: ignore[method-assign]
    app.state.service = service
    app.state.answers = Counter()
    app.add_middleware(RequestMiddleware, service.settings.max_body_bytes, app.state.answers)
    if origins := comma_separated(service.settings.cors_origins):
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Location", "Retry-After", "X-Job-Id", "X-Should-Retry"],
        )
    for kind in EXPECTED:
        app.add_exception_handler(kind, answer_error)
    app.include_router(jobs.router)
    app.include_router(captions.router)
    app.include_router(events.router)
    app.include_router(groups.router)
    app.include_router(keys.router)
    app.include_router(loras.router)
    app.include_router(usage.router)
    app.include_router(openai.router)
    app.include_router(replicate.router)
    app.include_router(console.router)
    app.include_router(models.router)
    app.include_router(health.router)
    app.include_router(files.router)
    return app
