"""What every request passes through: the limits on its body, and the one shape of error."""

import logging
from collections import Counter

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inkmill.api.http.body_budget import BodyBudget, RequestBody
from inkmill.infra.errors import BadRequest, NotFound, ServiceError, TooLarge, Unavailable
from inkmill.pipeline.errors import InputError, InputTooLarge
from inkmill.pipeline.validation import shown

log = logging.getLogger(__name__)

Answers = Counter[tuple[str, str, int]]  # by method, route and status

EXPECTED = (ServiceError, InputError, HTTPException, RequestValidationError)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_HUNG_UP = 499  # in the metrics, as in nginx's logs


class RequestMiddleware:
    def __init__(self, app: ASGIApp, max_body_bytes: int, answers: Answers) -> None:
        self._app = app
        self._room = BodyBudget(max_body_bytes)
        self._answers = answers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["path"] = scope["path"].rstrip("/") or "/"  # A route is the same with a trailing slash.
        body = RequestBody(scope, receive, self._room)
        status = 0

        async def send_and_note(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-content-type-options", b"nosniff")]
            await send(message)

        try:
            await self._app(scope, body.receive, send_and_note)
        except ClientDisconnect:
            status = status or _HUNG_UP
        except Exception as error:
            response = await answer_error(Request(scope), error)
            if not status:
                await response(scope, receive, send_and_note)
        finally:
            body.release()
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._answers[method, getattr(scope.get("route"), "path", "other"), status] += 1
        return None


async def answer_error(request: Request, error: Exception) -> JSONResponse:
    refusal = as_service_error(request, error)
    if isinstance(refusal, Unavailable):
        log.warning("A request met an outage", extra={"code": refusal.code, "cause": refusal.cause})
    return JSONResponse(refusal.body(), refusal.status, refusal.headers)


def as_service_error(request: Request, error: Exception) -> ServiceError:
    match error:
        case ServiceError():
            return error
        case InputError():
            kind = TooLarge if isinstance(error, InputTooLarge) else BadRequest
            return kind(str(error), param=error.param, code=error.code)
        case RequestValidationError():
            first = error.errors()[0]
            param, rule = str(first["loc"][-1]), first["msg"].removeprefix("Input ")
            return BadRequest(f"{param} is {shown(first.get('input'))}, but {rule}.", param=param)
        case HTTPException(status_code=404):
            return NotFound(f"There is no route {shown(request.scope['path'])}. /openapi.json lists them.")
        case HTTPException():
            code = "method_not_allowed" if error.status_code == 405 else "invalid_request"
            refusal = BadRequest(f"{str(error.detail).rstrip('.')}.", code=code)
            refusal.status = error.status_code
            refusal.headers.update(error.headers or {})
            return refusal
    route = getattr(request.scope.get("route"), "path", None)
    log.error("A fault in the API", exc_info=error, extra={"route": route})
    return ServiceError("The server met an unexpected error. Its log has the details.")
