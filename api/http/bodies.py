"""Reads a form's files, and JSON. It refuses JSON that would cost far more memory than its size."""

import asyncio
import json
import math
import re
from functools import reduce
from typing import Any

from fastapi import Request
from pydantic import BaseModel, JsonValue
from starlette.datastructures import UploadFile

from inkmill.infra.errors import BadRequest, TooLarge
from inkmill.infra.settings import Settings
from inkmill.pipeline.validation import within

MAX_DEPTH = 32
_SMALL_BYTES = 1 << 16
_SURROGATE = re.compile("[\ud800-\udfff]")


def json_body(fields: type[BaseModel], *, required: bool = True) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its body with `read_json`, after checking the key."""
    schema = fields.model_json_schema(ref_template="#/components/schemas/{model}")
    schema.pop("$defs", None)
    for field in schema["properties"].values():
        field.pop("default", None)  # Generators of types take a field that has one for a required field.
    return {"requestBody": {"required": required, "content": {"application/json": {"schema": schema}}}}


async def file_in(part: UploadFile | str) -> bytes | None:
    """The bytes of a form's part. None for text, and for a file input that was left empty."""
    if isinstance(part, UploadFile):
        data = await part.read()
        return data if data or part.filename else None
    # A file that was sent with no filename arrives as text, with one character for each byte.
    if "\0" in part:
        return part.encode("latin-1", errors="replace")
    return None


async def read_json(request: Request, if_empty: JsonValue = None) -> JsonValue:
    """Read the body as JSON whatever its Content-Type says, because `curl -d` labels JSON as a form."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
    if not body and if_empty is not None:
        return if_empty
    settings: Settings = request.app.state.service.settings
    # Files are base64, so only prompts and metadata can hold commas and brackets in any number.
    max_values = _SMALL_BYTES + 2 * settings.max_prompt_characters + settings.max_metadata_bytes
    if len(body) <= _SMALL_BYTES:
        return parse_json(body, max_values)
    return await asyncio.to_thread(parse_json, body, max_values)


def parse_json(body: bytes | bytearray, max_values: int) -> JsonValue:
    if not body or body.isspace():
        raise BadRequest("The body is empty. Send a JSON object.", code="invalid_json")
    # `[],` is three bytes here and sixty once parsed.
    if body.count(b",") + body.count(b"[") + body.count(b"{") > max_values:
        raise TooLarge(f"The body has over {max_values:,} commas and brackets, more than any request needs.")
    too_deep = BadRequest(f"The body is nested more than {MAX_DEPTH} levels deep.", code="invalid_json")
    fault = None
    try:
        value: JsonValue = json.loads(body)  # It also reads a BOM and UTF-16, which Windows tools write.
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        fault = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
    if fault:  # Raising outside `except` frees the parser's error, which holds a copy of the body.
        raise BadRequest(f"The body is not valid JSON: {fault}.", code="invalid_json")
    if _deeper_than(value, MAX_DEPTH):
        raise too_deep
    _refuse_unsound(value, ())
    return value


def _refuse_unsound(value: JsonValue, place: tuple[str | int, ...]) -> None:
    """Refuse NaN, infinity and half of a surrogate pair, which some JSON encoders let through."""
    fault = None
    if isinstance(value, dict):
        for name, member in value.items():
            _refuse_unsound(name, place)
            _refuse_unsound(member, (*place, name))
    elif isinstance(value, list):
        for index, member in enumerate(value):
            _refuse_unsound(member, (*place, index))
    elif isinstance(value, float) and not math.isfinite(value):
        fault = f"is {json.dumps(value)}, but JSON has only finite numbers."
    elif isinstance(value, str) and not value.isascii() and (half := _SURROGATE.search(value)):
        fault = (
            f"has the lone surrogate U+{ord(half[0]):X} at character {half.end()}. "
            "It was cut inside a character, or read in the wrong encoding."
        )
    if fault:
        path = reduce(within, place, "")
        raise BadRequest(f"{path or 'The body'} {fault}", code="invalid_json", param=path or None)


def _deeper_than(value: JsonValue, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(member, levels - 1) for member in members)
