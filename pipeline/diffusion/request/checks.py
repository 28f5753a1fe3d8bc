"""Refuses fields that contradict each other, and warns of those that were changed or left idle."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from inkmill.pipeline.declared import idle, refusal
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.request.sizing import asked_size, shaping_picture
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.family import Limits
from inkmill.pipeline.pictures.fields import idle_output_fields
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.validation import shown


def refuse_contradictions(request: Request, architecture: Architecture) -> None:
    if request.images and not max(architecture.references):
        raise refusal(request, "images", "this model draws from text alone, and cannot edit")
    if request.mask is not None and not request.has_pictures:
        raise InputError(
            "input.mask marks part of a picture, but there are no images and no init_image.",
            param="input.mask",
        )
    if request.mask is not None and request.output == "text":
        raise InputError('input.mask is for edits, but output is "text".', param="input.mask")
    if request.mask is not None and request.mask_mode == "cutout":
        raise refusal(request, "mask_mode", "a cut-out is its own mask. Leave input.mask out")
    if request.is_masked and (request.output == "text" or not request.has_pictures):
        field = "mask_mode" if request.extend is None else "extend"
        raise refusal(request, field, "that is for drawing around a picture in images or init_image")
    if request.init_image is not None and request.output == "text":
        raise InputError('input.init_image is for drawing, but output is "text".', param="input.init_image")
    if request.output == "text" and request.n > 1:
        raise refusal(request, "n", "a text answer is always the same, so it must be 1")
    if request.background == "transparent" and not architecture.alpha:
        raise refusal(request, "background", "this model cannot draw transparency")
    if request.background == "transparent" and request.output_format == "jpeg":
        raise refusal(request, "background", "JPEG has no alpha. Use png or webp")
    if request.step_cache and request.steps_computed is not None:
        raise refusal(request, "step_cache", "input.steps_computed skips steps too. Give one or the other")


def check_start_fits(start: Size, masked: Size) -> None:
    if not start.has_shape_of(masked):
        raise InputError(
            f"input.init_image is {start}, but under a mask it needs the output's shape, {masked}.",
            param="input.init_image",
        )


def check_writing(request: Request, architecture: Architecture, limits: Limits) -> None:
    if request.writes and (limits.no_writing or not architecture.writes):
        field = "output" if request.output == "text" else "rewrite"
        why = "the operator has switched writing off" if architecture.writes else "this model cannot write"
        message = f"input.{field} is {shown(getattr(request, field))}, but {why}. Leave it out."
        raise InputError(message, param=f"input.{field}", code="cannot_write")
    said = len(request.system_prompt or "") + sum(len(turn.content) for turn in request.history)
    limit = limits.max_prompt_characters
    if said > limit:
        raise InputError(
            f"input.system_prompt and history have {said:,} characters, but may have {limit:,} together.",
            param="input.history" if request.history else "input.system_prompt",
        )


def check_prompts(request: Request, architecture: Architecture, references: Sequence[Size]) -> None:
    if architecture.surely_fits(request, references):
        return
    with suppress(SetupError):  # This process may not have the tokenizer. The worker checks in any case.
        for field, prompt in architecture.branch_prompts(request, request.prompt).items():
            architecture.tokenize(prompt, references, f"input.{field}")
        if request.writes:
            architecture.tokenize_chat(request, references)


def warn(
    request: Request, architecture: Architecture, sized: Request, shapes: Sequence[Size], steps: int
) -> Iterator[str]:
    """`sized` is the request with its sizes filled in, and `shapes` are its pictures' own."""
    if request.output == "text":
        for field in sorted(request.model_fields_set - request.read_for_text):
            yield f'input.{field} has no effect when output is "text".'
        return
    yield from _size_changes(request, architecture, sized, shapes)
    yield from _changes(request, steps)
    yield from _idle_fields(request)
    if not architecture.scheduler.shift_terminal:
        yield from idle(request, ["terminal_shift"], "on this checkpoint, whose scheduler has no such shift")


def _size_changes(
    request: Request, architecture: Architecture, sized: Request, shapes: Sequence[Size]
) -> Iterator[str]:
    multiple = architecture.size_multiple
    asked = asked_size(request)
    size = Size(sized.width or 0, sized.height or 0)
    for field, wanted, side in zip(size._fields, asked, size, strict=True):
        if wanted not in (None, side):
            yield f"input.{field} {wanted} was floored to {side}, a multiple of {multiple}. See exact_size."
    if not shapes and not request.exact_size and None in asked and request.resolution % multiple:
        yield f"input.resolution {request.resolution} gives {size}: sides are multiples of {multiple}."
    if request.is_masked and asked != (None, None) and size != shapes[0]:
        yield f"Under a mask the output has the first reference's size, {shapes[0]}, and not {size}."
    if shapes and sized.draw_size and asked == (None, None) and not request.is_masked:
        photo = shapes[shaping_picture(architecture, request)]
        if size.pixels < photo.pixels:
            limits = "--max-side and --max-output-pixels"
            yield f"The reference is {photo}, but the output is {size}, the most that {limits} allow."
    if request.draw_size and not sized.draw_size:
        yield "input.draw_size has no effect unless an edit with exact_size keeps its reference's shape."
    is_read = shapes or request.aspect_ratio or None in asked
    if "resolution" in request.model_fields_set and not is_read:
        yield "input.resolution has no effect when there are no images and the size is given."


def _changes(request: Request, steps: int) -> Iterator[str]:
    if steps != request.num_inference_steps and "num_inference_steps" in request.model_fields_set:
        owner = "input.sigmas is a" if request.sigmas else "this checkpoint has its own"
        yield (
            f"input.num_inference_steps {request.num_inference_steps} has no effect: {owner} schedule of "
            f"{steps} steps."
        )
    if request.is_masked and request.output_format != "png":
        yield f"{request.output_format} is lossy, so the pixels outside the mask are exact only in png."


def _idle_fields(request: Request) -> Iterator[str]:
    given = request.model_fields_set
    yield from idle_output_fields(request)
    if request.negative_prompt is not None and not request.guided:
        yield "input.negative_prompt has no effect unless true_cfg_scale is above 1."
    if request.shift is not None and request.terminal_shift and "terminal_shift" in given:
        yield "input.terminal_shift has no effect with a fixed shift."
    for field in request.read_for_writing:
        if field in given and not request.writes:
            yield f"input.{field} has no effect, since this job writes nothing."
    yield from idle(request, ["history"], 'unless output is "text"')
    if request.mask is None and request.mask_mode != "cutout":
        yield from idle(request, ["mask_mode"], "without a mask")
    if request.init_image is None:
        yield from idle(request, ["strength"], "without init_image")
    for lora in request.loras:
        if not lora.scale:
            yield f"The LoRA {lora.name} has no effect at scale 0."
