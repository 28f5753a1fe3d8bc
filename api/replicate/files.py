"""Replicate's routes for files. A file is an upload, and its URL in an input stands for `file:ID`."""

from fastapi import Request, Response

from inkmill.api.http.auth import Caller, authenticate
from inkmill.api.replicate.routing import PREFIX, new_router
from inkmill.api.routes.files import delete_file, find_upload, keep_upload
from inkmill.api.service import service_of
from inkmill.api.views import rfc3339
from inkmill.infra.accounts.uploads import Upload

router = new_router()


@router.post("/files", status_code=201)
async def create_replicate_file(request: Request) -> dict[str, object]:
    caller = await authenticate(request)
    upload = await keep_upload(request, caller, "content", beside=("filename", "type", "metadata"))
    return _view(caller, upload)


@router.get("/files")
async def list_replicate_files(request: Request) -> dict[str, object]:
    caller = await authenticate(request)
    uploads = await service_of(request).uploads.all(caller.owner)
    return {"previous": None, "next": None, "results": [_view(caller, upload) for upload in uploads]}


@router.get("/files/{file_id}")
async def get_replicate_file(request: Request, file_id: str) -> dict[str, object]:
    caller = await authenticate(request)
    return _view(caller, await find_upload(request, caller, file_id))


@router.delete("/files/{file_id}")
async def delete_replicate_file(request: Request, file_id: str) -> Response:
    return await delete_file(request, file_id)


def _view(caller: Caller, upload: Upload) -> dict[str, object]:
    return {
        "id": upload.id,
        "name": upload.name,
        "content_type": upload.content_type,
        "size": upload.bytes,
        "etag": upload.sha256,
        "checksums": {"sha256": upload.sha256},
        "metadata": {},
        "created_at": rfc3339(upload.created),
        "expires_at": None,  # There is no fixed time, because each use postpones it.
        "urls": {"get": f"{caller.base_url}{PREFIX}/files/{upload.id}"},
    }
