"""Refuses fields that contradict each other, and warns of those that were changed or left idle."""

from collections.abc import Iterator

from inkmill.pipeline.diffusion.request import Request
from inkmill.pipeline.diffusion.sizing import asked_size
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.families.qwen_image_21.config import SLOT_PIXELS
from inkmill.pipeline.pictures.sizes import Size

_READ_FOR_TEXT = {"prompt", "images", "resolution", "output", "system_prompt", "history", "max_tokens", "n"}


def refuse_contradictions(request: Request) -> None:
    masked, text = request.mask is not None, request.output == "text"
    rules = [
        (masked and not request.images, "mask", "marks part of the first reference, but there are no images"),
        (masked and text, "mask", 'is for edits, but output is "text"'),
        (
            text and request.n > 1,
            "n",
            f"is {request.n}, but a text answer is always the same, so it must be 1",
        ),
        (
            request.background == "transparent" and request.output_format == "jpeg",
            "background",
            'is "transparent", but JPEG has no alpha. Use png or webp',
        ),
    ]
    for broken, field, reason in rules:
        if broken:
            raise InputError(f"input.{field} {reason}.", param=f"input.{field}")


def warn(request: Request, size: Size, steps: int) -> Iterator[str]:
    if request.output == "text":
        idle = sorted(request.model_fields_set - _READ_FOR_TEXT)
        yield from (f'{field} has no effect when output is "text".' for field in idle)
    else:
        yield from _changes(request, size, steps)
        yield from _idle_fields(request)


def _changes(request: Request, size: Size, steps: int) -> Iterator[str]:
    asked = asked_size(request)
    for field, wanted, side in zip(size._fields, asked, size, strict=True):
        if wanted not in (None, side):
            yield f"{field} {wanted} was floored to {side}, a multiple of {SLOT_PIXELS}."
    if not request.images and None in asked and request.resolution % SLOT_PIXELS:
        yield f"resolution {request.resolution} gives {size}: sides are multiples of {SLOT_PIXELS}."
    if steps != request.num_inference_steps and "num_inference_steps" in request.model_fields_set:
        yield (
            f"num_inference_steps {request.num_inference_steps} has no effect: this checkpoint has its own "
            f"schedule of {steps} steps."
        )
    if request.mask is not None and asked != (None, None):
        yield f"The edit is generated at {size}, but under a mask the output has the first reference's size."
    if request.mask is not None and request.output_format != "png":
        yield f"{request.output_format} is lossy, so the pixels outside the mask are exact only in png."


def _idle_fields(request: Request) -> Iterator[str]:
    given = request.model_fields_set
    if "true_cfg_scale" in given and request.negative_prompt is None:
        yield "true_cfg_scale has no effect without a negative_prompt, which may be empty."
    if request.negative_prompt is not None and not request.guided:
        yield "negative_prompt has no effect unless true_cfg_scale is above 1."
    if "resolution" in given and not (request.images or request.aspect_ratio or None in asked_size(request)):
        yield "resolution has no effect when there are no images and the size is given."
    for field in ("system_prompt", "max_tokens"):
        if field in given and not request.writes:
            yield f'{field} has no effect without rewrite, or output "text".'
    if request.history:
        yield 'history has no effect unless output is "text".'
    yield from (f"The LoRA {lora.name} has no effect at scale 0." for lora in request.loras if not lora.scale)
