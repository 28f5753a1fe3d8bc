"""The body of POST /v1/jobs, and the checks on all of it but `input`, which is the model's."""

import asyncio
import json
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, JsonValue

from inkmill.api.http.auth import Caller
from inkmill.api.outbound import Outbound, OutboundError, UrlRefused, parse_url
from inkmill.api.submit.names import Destination, GroupName
from inkmill.infra.errors import BadRequest, Forbidden, TooLarge
from inkmill.infra.queue.job import Priority
from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import DAY_SECONDS
from inkmill.pipeline.validation import validate

_LOOK_UP_SECONDS = 2


def _no_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


class JobRequest(BaseModel, extra="forbid"):
    model: str | None = Field(None, description="Optional where one model is served.")
    input: dict[str, JsonValue]
    webhook: str | None = Field(
        None, description="An http(s) URL that gets one signed POST when the job ends."
    )
    priority: Priority | None = Field(None, description="`normal` unless given.")
    deadline_seconds: Annotated[float, BeforeValidator(_no_truth_value)] | None = Field(
        None, gt=0, le=365 * DAY_SECONDS, description="The job fails if it has not ended this long from now."
    )
    metadata: dict[str, JsonValue] | None = Field(None, description="Yours. It comes back on the job.")
    group: GroupName | None = Field(
        None, description="A name of your choosing. The first job makes the group."
    )
    destination: Destination | None = Field(
        None, description="A path in your folder of the store, where the outputs are kept for good."
    )


def read_request(caller: Caller, body: JsonValue, settings: Settings) -> JobRequest:
    request = validate(JobRequest, body)
    if request.priority:
        check_priority(caller, request.priority)
    if request.metadata:
        _check_metadata(request.metadata, settings.max_metadata_bytes)
    return request


def check_priority(caller: Caller, priority: Priority) -> None:
    highest = caller.quota.max_priority
    if priority.outranks(highest):
        raise Forbidden(
            f'priority is "{priority}", but this key\'s highest is "{highest}".',
            param="priority",
            code="priority_not_allowed",
        )


async def check_webhook(outbound: Outbound, webhook: str) -> list[str]:
    """Refuse a webhook that could never be sent, and return a warning if it cannot be sent now."""
    try:
        async with asyncio.timeout(_LOOK_UP_SECONDS):
            await outbound.check(parse_url(webhook))
    except UrlRefused as error:
        raise BadRequest(f"webhook {error}.", param="webhook", code=error.code) from None
    except OutboundError as error:
        return [f"webhook {error}. It will be tried all the same."]
    except TimeoutError:
        pass  # every delivery checks again
    return []


def _check_metadata(metadata: dict[str, JsonValue], limit: int) -> None:
    try:
        size = len(json.dumps(metadata, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise BadRequest("metadata holds a number too large for JSON.", param="metadata") from None
    if size > limit:
        raise TooLarge(f"metadata is {size:,} bytes, but may be at most {limit:,}.", param="metadata")
