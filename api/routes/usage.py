"""The route that reports what keys have used."""

from datetime import UTC, date, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from inkmill.api.http.auth import authenticate
from inkmill.api.routes.queries import chosen_owner, refuse_unknown_parameters
from inkmill.api.service import service_of
from inkmill.api.views import as_response
from inkmill.infra.accounts.usage import DailyUsage, read_usage
from inkmill.infra.errors import BadRequest
from inkmill.infra.redis.keyspace import EVERYONE

router = APIRouter(prefix="/v1", tags=["Keys"])

_MOST_USAGE_DAYS = 3700


class UsageList(BaseModel):
    data: list[DailyUsage]


@router.get("/usage", response_model=UsageList)
async def get_usage(
    request: Request,
    first: Annotated[date | None, Query(alias="from", description="Default: the first of the month.")] = None,
    last: Annotated[date | None, Query(alias="to", description="It is included. Default: today.")] = None,
    owner: Annotated[str | None, Query(description="For operators: one key's id or label.")] = None,
) -> Response:
    """By UTC day, key and model. A key sees its own, and an operator all."""
    caller = await authenticate(request)
    refuse_unknown_parameters(request)
    today = datetime.now(UTC).date()
    first = first or min(last or today, today).replace(day=1)
    last = last or max(first, today)
    if first > last:
        raise BadRequest(f"from is {first}, but should not be after to, which is {last}.", param="from")
    last = min(last, today)
    if (last - first).days > _MOST_USAGE_DAYS:
        first = date.fromordinal(last.toordinal() - _MOST_USAGE_DAYS)
    is_all = caller.operator and owner in (None, EVERYONE)
    owner = None if is_all else await chosen_owner(request, caller, owner)
    return as_response(UsageList(data=await read_usage(service_of(request).database, owner, first, last)))
