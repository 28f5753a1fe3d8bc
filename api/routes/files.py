"""The routes under /v1/files: uploads, and the links that the API serves itself."""

import mimetypes
from collections.abc import Collection
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile

from inkmill.api.http.auth import Caller, authenticate
from inkmill.api.http.bodies import file_in
from inkmill.api.http.downloads import open_file
from inkmill.api.http.links import ANY_SITE
from inkmill.api.service import service_of
from inkmill.api.views import Moment, as_response
from inkmill.infra.accounts.uploads import USUAL_PURPOSE, Upload
from inkmill.infra.errors import BadRequest, Forbidden, NotFound
from inkmill.infra.store import LINK_ROUTE, REVALIDATE
from inkmill.infra.store.folder import FolderStore
from inkmill.pipeline.pictures.inline import check_size
from inkmill.pipeline.validation import shown

router = APIRouter(tags=["Files"])
for _kind in ("image/webp", "audio/wav", "audio/flac", "audio/pcm"):  # Not every Python knows these.
    mimetypes.add_type(_kind, f".{_kind.partition('/')[2]}")

_LONGEST_NAME = 255
_FORM: dict[str, Any] = {
    "type": "object",
    "properties": {"file": {"type": "string", "format": "binary"}},
    "required": ["file"],
}


class FileView(BaseModel):
    id: str = Field(description="Write it as `file:ID` wherever a job takes a file.")
    name: str
    content_type: str
    bytes: int
    sha256: str
    created_at: Moment = Field(description="OpenAI's SDKs, known by their User-Agent, get Unix seconds.")
    object: Literal["file"] = Field(description="This field and those after it are for OpenAI's clients.")
    filename: str
    purpose: str
    status: Literal["processed"]


class _OpenAiFileView(FileView):
    created_at: int


@router.post(
    "/v1/files",
    status_code=201,
    response_model=FileView,
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def upload_file(request: Request) -> Response:
    """It is kept as long as a job is, from its last use."""
    caller = await authenticate(request)
    upload = await keep_upload(request, caller, "file", beside=("purpose",))
    return as_response(_view(request, upload), 201)


@router.get("/v1/files/{file_id}", response_model=FileView)
async def describe_file(request: Request, file_id: str) -> Response:
    return as_response(_view(request, await find_upload(request, await authenticate(request), file_id)))


def _view(request: Request, upload: Upload) -> FileView:
    fields = dict(upload, object="file", filename=upload.name, status="processed")
    if "OpenAI/" in request.headers.get("user-agent", ""):
        return _OpenAiFileView(**fields, created_at=int(upload.created))
    return FileView(**fields, created_at=upload.created)


async def find_upload(request: Request, caller: Caller, file_id: str) -> Upload:
    upload = await service_of(request).uploads.get(caller.owner, file_id)
    if upload is None:
        raise NotFound(f"There is no file {shown(file_id)}. It may have expired.", code="file_not_found")
    return upload


async def keep_upload(request: Request, caller: Caller, param: str, beside: Collection[str] = ()) -> Upload:
    """Store the form's part named `param` as the caller's file. It may also have those in `beside`."""
    service = service_of(request)
    service.pairing.refuse_if_mismatched()
    room = service.settings.max_body_bytes  # A file with no filename counts as a text part.
    async with request.form(max_files=8, max_fields=8, max_part_size=room) as form:
        names = [name for name, _ in form.multi_items() if name not in beside]
        if any(name.startswith("expires_after") for name in names):
            message = "expires_after cannot be set here. Leave it out, and delete the file when it is done."
            raise BadRequest(message, param="expires_after")
        data = await file_in(form[param]) if names == [param] else None
        if data is None:
            message = f"Send a multipart form with one file named `{param}`, as `curl -F {param}=@a.png`."
            raise BadRequest(message, param=param)
        part, purpose = form[param], str(form.get("purpose") or USUAL_PURPOSE)
    if not data:
        raise BadRequest(f"{param} is empty.", param=param)
    check_size(len(data), param, service.settings.max_image_bytes)
    name = part.filename if isinstance(part, UploadFile) else None
    content_type = part.content_type if isinstance(part, UploadFile) else None
    return await service.uploads.add(
        caller.owner,
        data,
        name=(name or "")[:_LONGEST_NAME],
        content_type=(content_type or "application/octet-stream")[:_LONGEST_NAME],
        purpose=purpose[:_LONGEST_NAME],
        per_minute=caller.quota.per_minute,
    )


@router.delete("/v1/files/{file_id}", status_code=204)
async def delete_file(request: Request, file_id: str) -> Response:
    """Jobs that were submitted with it keep their own copies."""
    caller = await authenticate(request)
    upload = await find_upload(request, caller, file_id)
    await service_of(request).eraser.erase_upload(caller.owner, upload)
    return Response(status_code=204)


@router.api_route(LINK_ROUTE + "{key:path}", methods=["GET", "HEAD"], include_in_schema=False)
async def get_file(request: Request, key: str, expires: str = "", signature: str = "") -> Response:
    """Serves a folder's links, and S3's while its credentials would expire before a link of its own."""
    service = service_of(request)
    if not service.links.honours(key, expires, signature):
        message = "This link has expired or was altered. Read the job again for a fresh one."
        raise Forbidden(message, code="invalid_link")
    headers = ANY_SITE | {"Cache-Control": REVALIDATE}
    store = service.store
    if isinstance(store, FolderStore) and (store.root / key).is_file():
        file = FileResponse(store.root / key, headers=headers, stat_result=(store.root / key).stat())
        if request.headers.get("if-none-match") == file.headers["etag"]:
            return Response(status_code=304, headers=headers | {"ETag": file.headers["etag"]})
        return file
    pieces = await open_file(store, key)
    return StreamingResponse(pieces, headers=headers, media_type=mimetypes.guess_type(key)[0])
