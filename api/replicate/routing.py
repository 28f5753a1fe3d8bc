"""What Replicate's routes share: their prefix, and errors that its clients can read."""

from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute

from inkmill.api.http.middleware import EXPECTED, as_service_error

PREFIX = "/replicate/v1"


class _Route(APIRoute):
    """Adds `title`, `detail` and `status` to our shape of error, as Replicate's clients read only those."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def explain_errors(request: Request) -> Response:
            try:
                return await handle(request)
            except EXPECTED as error:
                refusal = as_service_error(request, error)
                status = HTTPStatus(refusal.status)
                if status == HTTPStatus.BAD_REQUEST and refusal.param:  # as Replicate refuses a field
                    status = HTTPStatus.UNPROCESSABLE_ENTITY
                problem = {"title": status.phrase, "detail": str(refusal), "status": status}
                return JSONResponse({**refusal.body(), **problem}, status, refusal.headers)

        return explain_errors


def new_router() -> APIRouter:
    return APIRouter(prefix=PREFIX, route_class=_Route)
