"""The routes by which a key keeps adapters of its own."""

import asyncio
import io
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from inkmill.api.http.auth import authenticate
from inkmill.api.http.body_budget import allow_streaming
from inkmill.api.service import service_of
from inkmill.api.views import as_response
from inkmill.infra.accounts.loras import NAME, KeptLora
from inkmill.infra.errors import BadRequest, NotFound, TooLarge
from inkmill.pipeline.family import AdaptableModel, Model
from inkmill.pipeline.lora.format import refuse_patterns
from inkmill.pipeline.validation import shown
from inkmill.pipeline.weights.headers import parse_header

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

router = APIRouter(prefix="/v1/loras", tags=["LoRAs"])

_MOST_BYTES = 2 << 30
_MOST_HEADER_BYTES = 8 << 20  # Parsing takes many times its size. Trainers write under a megabyte.
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class LoraView(BaseModel):
    object: Literal["lora"]
    name: str
    bytes: int
    created_at: int


class LoraList(BaseModel):
    object: Literal["list"]
    data: list[LoraView]


@router.put("/{name:path}", response_model=LoraView, openapi_extra={"requestBody": {"content": _BINARY}})
async def put_lora(request: Request, name: str) -> Response:
    """The body is a safetensors file of up to 2 GiB. It replaces this key's adapter of that name."""
    caller = await authenticate(request)
    service = service_of(request)
    service.pairing.refuse_if_mismatched()
    if not NAME.fullmatch(name):
        rule = "should be a letter or a digit, and then up to 99 more, or dots, dashes and underscores"
        raise BadRequest(f"name is {shown(name)}, but {rule}.", param="name")
    allow_streaming(request.scope, _MOST_BYTES)
    chunks = request.stream()
    start = await _read_header(chunks)
    size = await asyncio.to_thread(_declared_size, start, service.models)
    if size > _MOST_BYTES:
        raise TooLarge(f"The file has {size:,} bytes, but an adapter may have {_MOST_BYTES:,}.")
    if (length := int(request.headers.get("content-length", size))) != size:
        raise _wrong_length(length, size)
    file = io.BufferedReader(_Body(start, chunks, size))
    return as_response(_view(await service.kept_loras.put(caller.owner, name, file, size)))


@router.get("", response_model=LoraList)
async def list_loras(request: Request) -> Response:
    """This key's own adapters. A model's card lists the operator's too."""
    caller = await authenticate(request)
    loras = await service_of(request).kept_loras.all(caller.owner)
    return as_response(LoraList(object="list", data=[_view(loras[name]) for name in sorted(loras)]))


@router.delete("/{name:path}", status_code=204)
async def delete_lora(request: Request, name: str) -> None:
    """A job that asked for it and has not begun will fail."""
    caller = await authenticate(request)
    service = service_of(request)
    found = await service.kept_loras.all(caller.owner, name)
    if NAME.fullmatch(name):  # Even with no whole file, an API that died may have left a part of one.
        await service.eraser.erase_lora(caller.owner, name, found.get(name))
    if not found:
        raise NotFound(f"You have no LoRA {shown(name)}.", param="name", code="unknown_lora")


def _view(lora: KeptLora) -> LoraView:
    return LoraView(object="lora", name=lora.name, bytes=lora.bytes, created_at=lora.version // 10**6)


async def _read_header(chunks: AsyncIterator[bytes]) -> bytes:
    """At least the file's header, if it has one of a size that is allowed."""
    start = bytearray()
    async for chunk in chunks:
        start += chunk
        if len(start) >= 32 + min(int.from_bytes(start[:8], "little"), _MOST_HEADER_BYTES):
            break
    return bytes(start)


def _declared_size(start: bytes, models: Mapping[str, Model]) -> int:
    """The size of the whole file, if its header fits a model."""
    try:
        header = parse_header(lambda count: start[:count])
        refuse_patterns(header)
    except ValueError as error:
        raise _refusal(str(error)) from None
    reasons = []
    for name, model in models.items():
        if isinstance(model, AdaptableModel):
            try:
                model.check_lora(header)
                return header.file_bytes
            except ValueError as error:
                reasons.append(f"For {name}, {str(error)[:500]}")
    raise _refusal(". ".join(["it fits no model that is served here", *reasons]))


def _refusal(reason: str) -> BadRequest:
    return BadRequest(f"The file cannot be used as a LoRA: {reason}.", code="invalid_lora")


def _wrong_length(length: int, size: int) -> BadRequest:
    fault = "it was cut short" if length < size else "it goes on past its last tensor"
    return _refusal(f"{fault}, and should have {size:,} bytes")


class _Body(io.RawIOBase):
    """A request's body as a file for another thread to read. It fails unless it has exactly `size` bytes."""

    def __init__(self, start: bytes, chunks: AsyncIterator[bytes], size: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._chunks = chunks
        self._size = size
        self._unread = memoryview(start)
        self._received = len(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if not self._unread:
            self._unread = memoryview(asyncio.run_coroutine_threadsafe(self._next(), self._loop).result())
        target = memoryview(buffer)
        count = min(len(target), len(self._unread))
        target[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count

    async def _next(self) -> bytes:
        chunk = await anext(self._chunks, b"")
        self._received += len(chunk)
        if self._received > self._size or (not chunk and self._received < self._size):
            raise _wrong_length(self._received, self._size)
        return chunk
