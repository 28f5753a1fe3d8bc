"""The routes that describe the service: its models, fleet, health and metrics, and the caller's secret."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from inkmill.api.http.auth import Caller, authenticate
from inkmill.api.routes.metrics import Health, exposition
from inkmill.api.service import Service, service_of
from inkmill.api.views import FleetView, LoadView, ModelList, ModelView, as_response
from inkmill.infra.errors import NotFound, Unavailable
from inkmill.pipeline.lora.library import names_for
from inkmill.pipeline.validation import shown

router = APIRouter(tags=["Service"])

_STARTED = int(time.time())


@router.get("/v1/models", response_model=ModelList)
async def list_models(request: Request) -> Response:
    caller = await authenticate(request)
    service = service_of(request)
    return as_response(ModelList(data=[await _view_model(service, caller, name) for name in service.models]))


@router.get("/v1/models/{name:path}", response_model=ModelView)
async def get_model(request: Request, name: str) -> Response:
    caller = await authenticate(request)
    service = service_of(request)
    if name not in service.models:
        message = f"There is no model {shown(name)}. This server has {', '.join(service.models)}."
        raise NotFound(message, param="model", code="model_not_found")
    return as_response(await _view_model(service, caller, name))


@router.get("/v1/fleet", response_model=FleetView)
async def get_fleet(request: Request) -> Response:
    """Only operators see where the workers run."""
    caller, fleet = await authenticate(request), await _survey(service_of(request))
    if not caller.operator:
        hidden = dict.fromkeys(("host", "pid", "source"))
        fleet.workers = [worker.model_copy(update=hidden) for worker in fleet.workers]
    return as_response(fleet)


@router.get("/v1/webhooks/secret")
async def get_webhook_secret(request: Request) -> dict[str, str]:
    """The secret that signs this key's webhooks."""
    caller = await authenticate(request)
    secret = await service_of(request).authenticator.webhook_secret(caller.owner)
    return {"secret": secret, "key": secret}  # `key` is Replicate's name for it


@router.get("/metrics", response_class=Response)
async def get_metrics(request: Request) -> Response:
    await authenticate(request)
    service = service_of(request)
    totals = {name: await service.fleet.totals(name) for name in service.models}
    text = exposition(await _survey(service), totals, request.app.state.answers, await _health(service))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", openapi_extra={"security": []})
async def get_health() -> dict[str, str]:
    """The process is alive."""
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", openapi_extra={"security": []})
async def get_readiness(request: Request) -> dict[str, str]:
    """Redis and the store are a pair, and take writes. Jobs are taken even while there is no worker."""
    await service_of(request).pairing.check_ready()
    return {"status": "ok"}


async def _view_model(service: Service, caller: Caller, name: str) -> ModelView:
    model = service.models[name]
    features: dict[str, Any] = {}
    with suppress(Unavailable):  # with the adapters' bucket away, jobs that need none can still be made
        features = await asyncio.to_thread(model.features)
        if service.loras and "loras" in features:
            names = await asyncio.to_thread(names_for, service.loras, caller.owner)
            features["loras"] = [*names]
    return ModelView(
        id=name,
        created=_STARTED,
        default=name == service.default_model,
        family=model.family,
        description=model.description,
        input_schema=model.input_type.model_json_schema(),
        card=await service.fleet.card(name),
        **features,
    )


async def _health(service: Service) -> Health:
    memory = await service.database.command("INFO", "memory")
    ready = False
    with suppress(Unavailable):
        await service.pairing.check_ready()
        ready = True
    return Health(ready, memory["used_memory"], memory.get("maxmemory", 0))


async def _survey(service: Service) -> FleetView:
    workers, loads = await service.fleet.survey(list(service.models))
    targets = service.settings.target_utilization, service.settings.target_wait_seconds
    models = {
        name: LoadView(**dict(load), desired_workers=load.desired_workers(*targets))
        for name, load in loads.items()
    }
    return FleetView(workers=workers, models=models)
