"""The routes under /v1/groups."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from inkmill.api.http.auth import authenticate
from inkmill.api.http.bodies import json_body, read_json
from inkmill.api.routes.queries import WithDestinations, chosen_owner, refuse_unknown_parameters
from inkmill.api.service import service_of
from inkmill.api.submit.request import check_webhook
from inkmill.api.submit.submission import receiver_of
from inkmill.api.views import GroupView, as_response, view_group
from inkmill.infra.errors import Conflict, NotFound
from inkmill.infra.queue.groups import Group
from inkmill.pipeline.validation import shown, validate

router = APIRouter(prefix="/v1/groups", tags=["Groups"])

Owner = Annotated[str | None, Query(description="For operators: the id or label of the group's key.")]


class CloseRequest(BaseModel, extra="forbid"):
    webhook: str | None = Field(None, description="An http(s) URL that gets one `group.ended`.")


@router.post(
    "/{name:path}/close", response_model=GroupView, openapi_extra=json_body(CloseRequest, required=False)
)
async def close_group(request: Request, name: str, owner: Owner = None) -> Response:
    """No more jobs may join. The group ends when all its jobs have."""
    service = service_of(request)
    group = await _find(request, name, owner)
    webhook = validate(CloseRequest, await read_json(request, if_empty={})).webhook
    receiver = None
    if webhook is not None:
        await check_webhook(service.outbound, webhook)
        receiver = f"group-{receiver_of(group.owner, webhook)}"
    group = await service.groups.close(group, webhook, receiver) or group
    if webhook not in (None, group.webhook):
        raise Conflict(
            "This group was closed before, without that webhook.", param="webhook", code="group_closed"
        )
    return as_response(view_group(group))


@router.post("/{name:path}/cancel", response_model=GroupView)
async def cancel_group(request: Request, name: str, owner: Owner = None) -> Response:
    """Cancel all its jobs that have not ended. It does not close the group."""
    groups = service_of(request).groups
    group = await _find(request, name, owner)
    await groups.cancel(group)
    return as_response(view_group(await groups.get(group.owner, name) or group))


@router.get("/{name:path}", response_model=GroupView)
async def get_group(request: Request, name: str, owner: Owner = None) -> Response:
    return as_response(view_group(await _find(request, name, owner)))


@router.delete("/{name:path}", status_code=204)
async def delete_group(
    request: Request, name: str, owner: Owner = None, destinations: WithDestinations = False
) -> Response:
    """Stop its jobs, and erase them and the group."""
    group = await _find(request, name, owner)
    await service_of(request).eraser.erase_group(group, destinations=destinations)
    return Response(status_code=204)


async def _find(request: Request, name: str, owner: str | None) -> Group:
    caller = await authenticate(request)
    refuse_unknown_parameters(request)
    owner = await chosen_owner(request, caller, owner)
    group = await service_of(request).groups.get(owner, name) if name.isprintable() else None
    if group is None:
        message = f"There is no group {shown(name)}. Its first job makes it, and it expires after its last."
        raise NotFound(message, code="group_not_found")
    return group
