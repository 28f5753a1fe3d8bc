"""The routes that say how the service is doing: its fleet, metrics and health."""

from contextlib import suppress
from functools import reduce

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from inkmill.api.http.auth import authenticate
from inkmill.api.routes.metrics import Health, exposition
from inkmill.api.service import Service, service_of
from inkmill.api.views import FleetView, LoadView, as_response
from inkmill.infra.errors import Forbidden, Unavailable
from inkmill.infra.queue.fleet import Load

router = APIRouter(tags=["Service"])


@router.get("/v1/fleet", response_model=FleetView)
async def get_fleet(request: Request) -> Response:
    """Only operators see where the workers run."""
    caller, fleet = await authenticate(request), await _survey(service_of(request))
    if not caller.operator:
        hidden = dict.fromkeys(("host", "pid", "source", "fault"))
        fleet.workers = [worker.model_copy(update=hidden) for worker in fleet.workers]
    return as_response(fleet)


@router.get("/metrics", response_class=Response)
async def get_metrics(request: Request) -> Response:
    """For operators, since the totals are of every key's jobs."""
    if not (await authenticate(request)).operator:
        raise Forbidden("Only an operator's key may read the metrics.")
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


async def _health(service: Service) -> Health:
    memory = await service.database.command("INFO", "memory")
    ready = False
    with suppress(Unavailable):
        await service.pairing.check_ready()
        ready = True
    return Health(ready, memory["used_memory"], memory.get("maxmemory", 0), service.database.replicas.missing)


async def _survey(service: Service) -> FleetView:
    """A model that is no longer served is listed for as long as jobs wait for it."""
    names = dict.fromkeys([*service.models, *await service.fleet.carded_models()])
    workers, loads = await service.fleet.survey(list(names))
    targets = service.settings.target_utilization, service.settings.target_wait_seconds
    models = {
        name: LoadView(**dict(load), desired_workers=load.desired_workers(*targets))
        for name, load in loads.items()
        if name in service.models or load.queued
    }
    # One worker serves all of --models, so only the first of them asks for any.
    if sharing := [name for name in service.models.sharing if name in models]:
        # More workers would not help a model that fails to load, so its jobs only keep the fleet from zero.
        for name in set(sharing).intersection(service.models.failed):
            loads[name] = loads[name].model_copy(
                update={"backlog_seconds": 0, "arriving_seconds_per_second": 0}
            )
        together = reduce(Load.plus, (loads[name] for name in sharing))
        models[sharing[0]].desired_workers = together.desired_workers(*targets)
        for name in sharing[1:]:
            models[name].desired_workers = 0
            models[name].counted_with = sharing[0]
    return FleetView(workers=workers, models=models)
