"""What the forwarded picture families share: their checks, and OpenAI's two image routes."""

import asyncio
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, JsonValue

from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.forwarded.model import Errand, ForwardedModel
from inkmill.pipeline.forwarded.upstream import Reply, cut_short, from_base64, unusable
from inkmill.pipeline.pictures.fields import ImageRequest, idle_output_fields
from inkmill.pipeline.pictures.read import read_picture, reread_picture
from inkmill.pipeline.pictures.seeds import noise_seed, with_reference_seeds
from inkmill.pipeline.pictures.sizes import LEAST_SIDE, Size, read_size
from inkmill.pipeline.pictures.write import cropped, on_white, resized, write_picture

__all__ = ["ImageModel", "ImageRequest"]

MOST_STEPS = 200  # vLLM-Omni refuses more.
_USUAL_SIDE = 1024

Request = TypeVar("Request", bound=ImageRequest)


class _Picture(BaseModel):
    b64_json: str | None = None
    revised_prompt: str | None = None


class _Answer(BaseModel):
    """A whole reply, or one of the events that vLLM-Omni streams an edit in."""

    data: list[_Picture] | None = None
    cot_output: str | None = None
    delta: str = ""


class ImageModel(ForwardedModel[Request]):
    """The base of a forwarded picture family. A subclass's `make` calls `draw` with the family's fields."""

    file_fields: ClassVar[Sequence[str]] = ("images",)
    most_images: int = 10
    takes_alpha: ClassVar[bool] = False
    step_seconds: ClassVar[float] = 0.2  # The cost of one step, for a megapixel.

    def bounds(self) -> dict[str, Any]:
        most_steps = min(self.limits.max_steps, MOST_STEPS)
        usual_steps = self.request_type.model_fields["num_inference_steps"].default
        return super().bounds() | {
            "images": Field(max_length=min(self.most_images, self.limits.max_images)),
            "num_inference_steps": Field(usual_steps and min(usual_steps, most_steps), le=most_steps),
        }

    def check(self, request: Request) -> None:
        if not request.images:  # An edit's size may depend on its reference, so `complete` checks it.
            self._check_size(request, _asked_size(request))

    def _check_size(self, request: Request, size: Size | None) -> None:
        if size is None:
            return
        width, height = size
        side = self.limits.max_side
        pixels = self.limits.max_output_pixels
        if min(width, height) < LEAST_SIDE or max(width, height) > side or width * height > pixels:
            longer = "input.width" if width >= height else "input.height"
            raise InputError(
                f"The size is {width}x{height}, but its sides may be from {LEAST_SIDE} to {side}, "
                f"with at most {pixels:,} pixels.",
                param="input.size" if request.size else longer,
            )

    def complete(self, request: Request, files: Sequence[bytes], warnings: list[str]) -> Request:
        shapes = []
        seeds = []
        limits = self.limits
        for index, data in enumerate(files):
            picture = read_picture(
                data,
                f"input.images[{index}]",
                max_bytes=limits.max_image_bytes,
                max_pixels=limits.max_image_pixels,
            )
            shapes.append(picture.image.size)
            seeds.append(picture.seed)
            warnings += picture.warnings
        size = _asked_size(request, shapes)
        self._check_size(request, size)
        warnings += idle_output_fields(request)
        sized = request.model_copy(update={"size": None, **(size._asdict() if size else {})})
        return self.fill_in(with_reference_seeds(sized, seeds), shapes, warnings)

    def fill_in(self, request: Request, shapes: Sequence[tuple[int, int]], warnings: list[str]) -> Request:
        """Let a subclass fill in fields and add warnings, given each reference's width and height."""
        return request

    def cost(self, request: Request) -> float:
        megapixels = (request.width or _USUAL_SIDE) * (request.height or _USUAL_SIDE) / 2**20
        return self.step_seconds * (request.num_inference_steps or 50) * (megapixels + len(request.images))

    def prepare(self, files: Sequence[bytes]) -> list[bytes]:
        """Convert to upright sRGB PNGs, because an upstream may not read HEIC, EXIF or colour profiles."""
        return [self._plain_png(data, f"input.images[{index}]") for index, data in enumerate(files)]

    async def draw(
        self, request: Request, errand: Errand, more: Mapping[str, JsonValue], draw_size: str | None = None
    ) -> Artifact:
        """Ask for one picture, as an edit if there are references. `more` holds the family's own fields.

        With a `draw_size`, the picture is drawn at that size and scaled to the one that was asked for.
        """
        size = _asked_size(request)
        if size and request.exact_size:
            size = size.ceiled()
        drawn = draw_size or (size and str(size))
        fields: dict[str, JsonValue] = {
            "prompt": request.prompt or " ",  # A server takes an empty field for a missing one.
            "size": drawn,
            "num_inference_steps": request.num_inference_steps,
            "seed": noise_seed(request, errand.seed, errand.files),
            "response_format": "b64_json",
        }
        uploads = [("image", (f"{index}.png", data, "image/png")) for index, data in enumerate(errand.files)]
        path = "/images/edits" if uploads else "/images/generations"
        async with errand.upstream.post(path, {**fields, **more}, uploads) as reply:
            pictures, reasoning = await _read_reply(reply, errand)
        if not pictures or not pictures[0].b64_json:
            raise unusable("holds no picture as b64_json")
        artifact = await asyncio.to_thread(self._file, pictures[0].b64_json, request, errand, bool(draw_size))
        details = {"reasoning": reasoning, "revised_prompt": pictures[0].revised_prompt}
        return replace(artifact, details={name: text for name, text in details.items() if text})

    def _plain_png(self, data: bytes, param: str) -> bytes:
        image = reread_picture(data, param)
        if not (self.takes_alpha and _has_transparency(image)):
            image = on_white(image)
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=1)
        return file.getvalue()

    def _file(self, encoded: str, request: Request, errand: Errand, is_scaled: bool) -> Artifact:
        """Decode the upstream's picture and write it anew, to check it and mark it as AI-generated."""
        data = from_base64(encoded)
        try:
            picture = read_picture(data, "it", max_bytes=len(data), max_pixels=self.limits.max_image_pixels)
        except InputError as error:
            raise unusable(f"holds no usable picture: {str(error).partition('. ')[0].rstrip('.')}") from None
        pixels = np.asarray(picture.image)
        size = _asked_size(request)
        if size and is_scaled:
            pixels = resized(pixels, size)
        elif size and request.exact_size:
            pixels = np.asarray(cropped(picture.image, size))
        return write_picture(
            pixels,
            request.output_format,
            model=errand.model_name,
            seed=errand.seed,
            quality=request.output_quality,
        )


def true_guidance(scale: float | None, negative_prompt: str | None) -> dict[str, JsonValue]:
    """The fields to send, so that the scale alone decides whether the upstream guides.

    vLLM-Omni guides only if it has a negative prompt, and takes an empty text or a 0 for a missing field.
    """
    if scale is not None:
        scale = max(scale, 1)
    if negative_prompt is not None or scale not in (None, 1):
        negative_prompt = negative_prompt or " "
    return {"true_cfg_scale": scale, "negative_prompt": negative_prompt}


async def _read_reply(reply: Reply, errand: Errand) -> tuple[list[_Picture] | None, str]:
    """Return a reply's pictures and the model's reasoning, which is also passed on to the job's text."""
    if not reply.is_stream:
        answer = await reply.json(_Answer)
        errand.write(answer.cot_output or "")
        return answer.data, answer.cot_output or ""
    pictures = None
    reasoning = []
    async for answer in reply.events(_Answer):
        errand.write(answer.delta)
        reasoning.append(answer.delta)
        if answer.data is not None:
            pictures = answer.data
    if pictures is None:
        raise cut_short()
    return pictures, "".join(reasoning)


def _asked_size(request: ImageRequest, shapes: Sequence[tuple[int, int]] = ()) -> Size | None:
    """The size to ask the upstream for. With neither side given it is None, and the upstream chooses."""
    width, height = read_size(request.size, request.width, request.height)
    if width is None and height is None:
        return None
    if shapes and width is not None and height is None:
        return Size(*shapes[0]).scaled(width / shapes[0][0])
    if shapes and height is not None and width is None:
        return Size(*shapes[0]).scaled(height / shapes[0][1])
    return Size(_USUAL_SIDE if width is None else width, _USUAL_SIDE if height is None else height)


def _has_transparency(image: Image.Image) -> bool:
    return image.getchannel("A").getextrema() != (255, 255)
