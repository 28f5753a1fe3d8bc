"""Serves the console: static files that use the API, with no build step and no other host."""

import hashlib
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Request, Response

from inkmill.api.console import upright

router = APIRouter(include_in_schema=False)
router.include_router(upright.router)

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    file.name: file.read_bytes()
    for file in (files(__name__) / "static").iterdir()
    if PurePath(file.name).suffix in _TYPES
}
_HEADERS = {
    # Outputs come from the store or a CDN, wherever that is. Nothing else may leave this origin.
    "content-security-policy": "default-src 'self'; img-src * data:; media-src * data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
async def get_console(request: Request) -> Response:
    return await get_console_file(request, "index.html")


@router.get("/console/{name}")
async def get_console_file(request: Request, name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    headers = _HEADERS | {"etag": f'"{hashlib.sha256(_FILES[name]).hexdigest()[:16]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(_FILES[name], headers=headers, media_type=_TYPES[PurePath(name).suffix])
