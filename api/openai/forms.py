"""Reads a body, JSON or multipart, into the same shape."""

import asyncio
import hashlib
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from fastapi import Request
from pydantic import JsonValue

from inkmill.api.http.bodies import file_in, read_json
from inkmill.api.service import service_of
from inkmill.infra.errors import BadRequest
from inkmill.pipeline.validation import shown

Fields = dict[str, JsonValue]

_MAX_PARTS = 200
# How the SDKs flatten JSON: `seed`, `image[]`, `image[0]`, `metadata[order]`, `images[][image_url]`.
_PART_NAME = re.compile(r"(?P<name>[^\[\]]+)(?P<item>\[[0-9]*\])?(?:\[(?P<key>[^\[\]]+)\])?")


@dataclass(frozen=True)
class Body:
    """A request's fields. The value for an uploaded file is its key in `uploads`."""

    fields: Fields
    uploads: dict[str, bytes] = field(default_factory=dict)
    is_form: bool = False  # In a form, every value is text.


async def read_body(request: Request) -> Body:
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await _read_form(request)
    fields = await read_json(request)
    if not isinstance(fields, dict):
        raise BadRequest(f"The body is {shown(fields)}, but should be a JSON object.")
    return Body(fields)


async def _read_form(request: Request) -> Body:
    uploads: dict[str, bytes] = {}
    parts: list[tuple[str, str]] = []
    # A text part may be a data URL, so it gets as much room as a file.
    room = service_of(request).settings.max_body_bytes
    async with request.form(max_files=_MAX_PARTS, max_fields=_MAX_PARTS, max_part_size=room) as form:
        for name, part in form.multi_items():
            is_prompt = name.endswith("prompt") and isinstance(part, str)
            data = None if is_prompt else await file_in(part)
            if data is not None:
                # A hash cannot collide with typed text, and is the same when the request is retried.
                key = f"upload:{(await asyncio.to_thread(hashlib.sha256, data)).hexdigest()}"
                uploads[key] = data
                parts.append((name, key))
            elif isinstance(part, str) and (part or is_prompt):  # Forms send blank fields too.
                parts.append((name, part))
    return Body(_unflatten(parts), uploads, is_form=True)


def _unflatten(parts: list[tuple[str, str]]) -> Fields:
    items: defaultdict[str, list[JsonValue]] = defaultdict(list)
    objects: dict[tuple[str, str | int], Fields] = {}
    seen: Counter[str] = Counter()
    lists = set()
    for part_name, value in parts:
        parsed = _PART_NAME.fullmatch(part_name)
        name, item, key = parsed.group("name", "item", "key") if parsed else (part_name, None, None)
        if item:
            lists.add(name)
        if not key:
            items[name].append(value)
            continue
        # The Python SDK sends all the items' first keys, then all their second, so only order pairs them.
        place = name, item if item and item != "[]" else seen[part_name]
        seen[part_name] += 1
        if place not in objects:
            objects[place] = {}
            items[name].append(objects[place])
        objects[place][key] = value
    for (name, index), each in objects.items():
        if isinstance(index, int) and each.keys() != objects[name, 0].keys():
            message = f"{shown(name)} has items with different keys, which a form cannot pair up."
            raise BadRequest(
                f"{message} Give each the same keys, or send the list as JSON text.", param=name[:60]
            )
    return {name: each if name in lists or len(each) > 1 else each[0] for name, each in items.items()}
