"""The routes that describe the models."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from inkmill.api.http.auth import Caller, authenticate
from inkmill.api.service import Service, service_of
from inkmill.api.views import ModelList, ModelView, as_response
from inkmill.infra.errors import NotFound, Unavailable
from inkmill.pipeline.family import SpeakingModel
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
    if name not in (*service.models, *service.models.not_loaded):
        message = f"There is no model {shown(name)}. This server has {', '.join(service.models)}."
        raise NotFound(message, param="model", code="model_not_found")
    service.models.choose(name)  # One that failed to load is refused as its jobs are.
    return as_response(await _view_model(service, caller, name))


async def _view_model(service: Service, caller: Caller, name: str) -> ModelView:
    model = service.models[name]
    features: dict[str, Any] = {}
    with suppress(Unavailable):  # with the adapters' bucket away, jobs that need none can still be made
        features.update(await asyncio.to_thread(model.features))
        if "loras" in features:
            names: list[Any] = features["loras"]
            if service.loras:
                names = await asyncio.to_thread(names_for, service.loras, caller.owner)
            features["loras"] = sorted({*names, *await service.kept_loras.all(caller.owner)})
    if isinstance(model, SpeakingModel):
        kept = await service.voices.all(caller.owner) if model.clones else []
        features |= {"voices": [*model.presets, *(voice.name for voice in kept)], "clones": model.clones}
    return ModelView(
        id=name,
        created=_STARTED,
        default=name == service.models.default,
        family=model.family,
        description=model.description,
        input_schema=model.input_type.model_json_schema(),
        card=await service.fleet.card(name),
        **features,
    )
