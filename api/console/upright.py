"""Shows the console an upload as a job would read it.

Browsers ignore some formats' turns, and cannot show others at all, so a mask is painted over this.
"""

import asyncio
import io

from fastapi import APIRouter, Request
from pydantic import BaseModel

from inkmill.api.http.auth import authenticate
from inkmill.api.http.bodies import read_json
from inkmill.api.service import service_of
from inkmill.infra.settings import Settings
from inkmill.pipeline.pictures.inline import data_url, decode_inline
from inkmill.pipeline.pictures.read import read_picture
from inkmill.pipeline.validation import validate

router = APIRouter(include_in_schema=False)

_LONGEST_WEBP_SIDE = 16383


class Shown(BaseModel):
    link: str


@router.post("/console/upright")
async def get_upright(request: Request) -> Shown:
    caller, service = await authenticate(request), service_of(request)
    link = validate(Shown, await read_json(request)).link
    async with service.submissions.fetcher.slot(caller), service.submissions.planner.decoding:
        return Shown(link=await asyncio.to_thread(_upright, link, service.settings))


def _upright(link: str, settings: Settings) -> str:
    data = decode_inline(link, "link", settings.max_image_bytes)
    limits = {"max_bytes": settings.max_image_bytes, "max_pixels": settings.max_image_pixels}
    image = read_picture(data, "link", **limits).image
    image.thumbnail((_LONGEST_WEBP_SIDE, _LONGEST_WEBP_SIDE))
    file = io.BytesIO()
    image.save(file, "WEBP", method=0)
    return data_url(file.getvalue(), "image/webp")
