"""The routes for API keys."""

import logging
import re
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from inkmill.api.http.auth import authenticate
from inkmill.api.http.bodies import json_body, read_json
from inkmill.api.routes.queries import refuse_unknown_parameters
from inkmill.api.service import service_of
from inkmill.api.submit.names import Label
from inkmill.api.views import Moment, as_response
from inkmill.infra.accounts.api_keys import USUAL_QUOTA, ApiKey
from inkmill.infra.errors import Conflict, Forbidden, NotFound, Unavailable
from inkmill.infra.queue.job import Priority
from inkmill.infra.queue.quota import OPERATOR, Quota
from inkmill.pipeline.validation import shown, validate

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1", tags=["Keys"])

_ID = re.compile("[0-9a-f]{10}")
_Count = Annotated[int, Field(ge=0, le=10**12, strict=True)]
_Bytes = Annotated[int, Field(ge=0, lt=10**14, strict=True)]
_Seconds = Annotated[float, Field(ge=0, le=10**12, strict=True)]


class KeyChange(BaseModel, extra="forbid"):
    """A limit that is left out stays as it is. 0 or null lifts it."""

    label: Label | None = None
    max_waiting: _Count | None = Field(None, description="Jobs that it may have queued.")
    max_running: _Count | None = Field(None, description="Jobs that workers may hold for it at once.")
    per_minute: _Count | None = Field(None, description="Jobs that it may submit in a minute.")
    monthly_gpu_seconds: _Seconds | None = Field(None, description="For each calendar month, in UTC.")
    max_stored_bytes: _Bytes | None = Field(None, description="What its files may hold together.")
    max_priority: Priority | None = None

    def limits(self) -> dict[str, object]:
        given = self.model_dump(include=set(Quota.model_fields), exclude_unset=True)
        return {name: value or getattr(Quota(), name) for name, value in given.items()}


class KeyRequest(KeyChange):
    """A limit that is left out gets its usual value. 0 or null lifts it."""

    label: Label
    operator: bool = Field(
        False, description="It may reach anyone's jobs, and has no limits but those given."
    )


class KeyView(Quota):
    id: str = Field(description="The `owner` of its jobs.")
    label: str
    operator: bool
    created_at: Moment | None
    revoked_at: Moment | None


class NewKeyView(KeyView):
    key: str = Field(description="The secret. It is shown only this once.")


class KeyList(BaseModel):
    data: list[KeyView]
    next: str | None = Field(description="The `cursor` of the next page, if there is one.")


@router.post("/keys", status_code=201, response_model=NewKeyView, openapi_extra=json_body(KeyRequest))
async def create_key(request: Request) -> Response:
    await _require_operator(request)
    keyring = service_of(request).keyring
    asked = validate(KeyRequest, await read_json(request))
    quota = (Quota() if asked.operator else USUAL_QUOTA).model_copy(update=asked.limits())
    secret = await keyring.create(asked.label, quota, operator=asked.operator)
    key = await keyring.identify(secret)
    assert key
    log.info("Key created", extra={"owner": key.id})
    return as_response(NewKeyView(**dict(_view(key)), key=secret), 201)


@router.get("/keys", response_model=KeyList)
async def list_keys(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    cursor: Annotated[int, Query(ge=0, lt=2**53, description="The last page's `next`.")] = 0,
) -> Response:
    """Oldest first, with those that were revoked."""
    await _require_operator(request)
    keys, following = await service_of(request).keyring.page(cursor, limit)
    return as_response(KeyList(data=[_view(key) for key in keys], next=str(following) if following else None))


@router.get("/keys/{key_id}", response_model=KeyView)
async def get_key(request: Request, key_id: str) -> Response:
    return as_response(_view(await _find(request, key_id)))


@router.patch("/keys/{key_id}", response_model=KeyView, openapi_extra=json_body(KeyChange))
async def change_key(request: Request, key_id: str) -> Response:
    key = await _find(request, key_id)
    asked = validate(KeyChange, await read_json(request))
    fields = {"label": asked.label} if asked.label else {}
    return as_response(_view(await service_of(request).keyring.change(key, asked.limits(), **fields)))


@router.post("/keys/{key_id}/rotate", response_model=NewKeyView)
async def rotate_key(request: Request, key_id: str) -> Response:
    """A new secret for the same id, jobs and usage. The old one stops working at once."""
    key = await _find(request, key_id)
    if key.revoked:
        raise Conflict("This key has been revoked. Create another.", code="key_revoked")
    secret = await service_of(request).keyring.rotate(key)
    with suppress(Unavailable):  # The caller must learn the new secret. A chore tries this again.
        await service_of(request).journal.note_keys()
    log.info("Key rotated", extra={"owner": key.id})
    return as_response(NewKeyView(**dict(_view(key)), key=secret))


@router.delete("/keys/{key_id}", status_code=204)
async def revoke_key(
    request: Request,
    key_id: str,
    erase: Annotated[bool, Query(description="Also erase all its jobs, groups and files.")] = False,
) -> Response:
    service = service_of(request)
    await _require_operator(request)
    # A Redis that was restored may never have heard of the key.
    is_forgotten = erase and _ID.fullmatch(key_id) and not await service.keyring.get(key_id)
    if not (is_forgotten and await service.eraser.has_files(key_id)):
        await service.keyring.revoke(await _find(request, key_id))
        log.info("Key revoked", extra={"owner": key_id})
    if erase:
        await service.journal.note_erased_key(key_id)
        await service.eraser.erase_owner(key_id)
    await service.journal.note_keys()
    return Response(status_code=204)


@router.get("/webhooks/secret")
async def get_webhook_secret(request: Request) -> dict[str, str]:
    """The secret that signs this key's webhooks."""
    caller = await authenticate(request)
    secret = await service_of(request).authenticator.webhook_secret(caller.owner)
    return {"secret": secret, "key": secret}  # `key` is Replicate's name for it


@router.get("/me", response_model=KeyView)
async def get_own_key(request: Request) -> Response:
    """The calling key and its limits."""
    caller = await authenticate(request)
    key = await service_of(request).keyring.get(caller.owner)
    if key is None:
        return as_response(
            KeyView(id=OPERATOR, label=OPERATOR, operator=True, created_at=None, revoked_at=None)
        )
    return as_response(_view(key))


async def _require_operator(request: Request) -> None:
    if not (await authenticate(request)).operator:
        raise Forbidden("Keys are managed by operators. GET /v1/me shows this key.")
    refuse_unknown_parameters(request)


async def _find(request: Request, key_id: str) -> ApiKey:
    await _require_operator(request)
    key = await service_of(request).keyring.get(key_id)
    if key is None:
        # What was sent is not quoted if it is a key's secret.
        named = "by that id" if key_id.startswith("ink_") else shown(key_id)
        raise NotFound(f"There is no key {named}. GET /v1/keys lists their ids.", code="key_not_found")
    return key


def _view(key: ApiKey) -> KeyView:
    return KeyView(
        **dict(key.quota),
        id=key.id,
        label=key.label,
        operator=key.operator,
        created_at=key.created,
        revoked_at=key.revoked,
    )
