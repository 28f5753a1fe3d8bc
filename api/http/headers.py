"""The headers that say how a job is submitted: `Prefer` and `Idempotency-Key`."""

import re
from contextlib import suppress

from fastapi import Request

from inkmill.infra.errors import BadRequest

LONGEST_WAIT_SECONDS = 600
_LONGEST_IDEMPOTENCY_KEY = 255
_PREFER_WAIT = re.compile(r'(?:^|[,;])\s*wait\s*(?:=\s*"?([^,;"]*)"?\s*)?(?:$|[,;])', re.IGNORECASE)


def preferred_wait(request: Request) -> float:
    if not (asked := _PREFER_WAIT.search(",".join(request.headers.getlist("prefer")))):
        return 0
    if asked[1] is None:
        return 60  # as Replicate has it
    with suppress(ValueError):
        if (seconds := float(asked[1])) >= 0:
            return min(seconds, LONGEST_WAIT_SECONDS)
    raise BadRequest(f"Prefer has wait={asked[1][:20]}, but should have wait=SECONDS.", param="Prefer")


def read_idempotency_key(request: Request) -> str | None:
    key = request.headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= _LONGEST_IDEMPOTENCY_KEY:
        message = (
            f"Idempotency-Key has {len(key)} characters, but should have 1 to {_LONGEST_IDEMPOTENCY_KEY}."
        )
        raise BadRequest(message, param="Idempotency-Key")
    return key
