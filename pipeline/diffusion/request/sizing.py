"""The sizes of a job: the one that it delivers, the one that it draws, and those of its references."""

import math
from collections.abc import Sequence

from inkmill.pipeline.declared import refusal
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Limits
from inkmill.pipeline.pictures.sizes import (
    LEAST_SIDE,
    Size,
    fit,
    parse_ratio,
    parse_size,
    read_size,
    size_for_ratio,
    with_ratio,
)


def asked_size(request: Request) -> tuple[int | None, int | None]:
    """The width and height that a request gives, in whichever of the three ways."""
    if request.aspect_ratio is None:
        return read_size(request.size, request.width, request.height)
    given = [field for field in ("size", "width", "height") if getattr(request, field) is not None]
    if given:
        raise InputError(
            f"input.aspect_ratio and input.{given[0]} both set the size. Give one or the other.",
            param="input.aspect_ratio",
        )
    ratio = parse_ratio(request.aspect_ratio)
    size = request.trained_size(ratio) or size_for_ratio(ratio, request.resolution)
    return with_ratio(size, ratio) if request.exact_size else size


def with_sizes(
    architecture: Architecture, request: Request, shapes: Sequence[Size], limits: Limits
) -> Request:
    """Fill in `width`, `height` and `draw_size`, given the pictures' own sizes. Raises InputError.

    That of `init_image` comes after those of the references.
    """
    draw_size = None
    if shapes and request.exact_size and request.output == "image":
        shape = shapes[shaping_picture(architecture, request)]
        size = _exact_edit_size(architecture, request, shape, limits)
        _check_output(request, size, "images" if request.images else "init_image", limits)
        draw_size = _shared_grid(architecture, request, shape, size, limits)
    else:
        size = _plain_size(architecture, request, shapes, limits)
    return request.model_copy(update={**size._asdict(), "draw_size": draw_size and str(draw_size)})


def shaping_picture(architecture: Architecture, request: Request) -> int:
    """The index of the picture that gives the output its shape. `init_image` follows the references."""
    if request.init_image is None or (request.images and request.is_masked):
        return architecture.shaping_reference(request)
    return len(request.images)


def picture_param(request: Request, index: int) -> str:
    return f"input.images[{index}]" if index < len(request.images) else "input.init_image"


def drawn_size(architecture: Architecture, request: Request) -> Size:
    """The size on the model's grid at which a planned request is drawn."""
    if request.draw_size:
        return parse_size(request.draw_size)
    return architecture.grid_size(Size(request.width or 0, request.height or 0))


def reference_size(architecture: Architecture, request: Request, index: int, shape: Size) -> Size:
    """The size at which the model sees one reference of a planned request."""
    if request.draw_size and index == architecture.shaping_reference(request):
        is_shaping = index == shaping_picture(architecture, request)
        if is_shaping or Size(request.width or 0, request.height or 0).has_shape_of(shape):
            return parse_size(request.draw_size)
    return architecture.reference_size(request, shape)


def _plain_size(architecture: Architecture, request: Request, shapes: Sequence[Size], limits: Limits) -> Size:
    """The size that was asked for, or else the one that diffusers would choose."""
    width, height = asked_size(request)
    references = [architecture.reference_size(request, shape) for shape in shapes]
    default, field = architecture.default_size(request, references, limits)
    if shapes and request.init_image is not None:
        default, field = within(shapes[-1], limits), "init_image"
    size = Size(default.width if width is None else width, default.height if height is None else height)
    if not request.exact_size:
        size = size.floored(architecture.size_multiple)
    if request.output == "image":
        _check_output(request, size, field, limits)
    return size


def _exact_edit_size(architecture: Architecture, request: Request, shape: Size, limits: Limits) -> Size:
    """Whatever the request leaves open follows from the reference."""
    width, height = asked_size(request)
    if width is not None and height is not None:
        return Size(width, height)
    if width is not None:
        return shape.scaled(width / shape.width)
    if height is not None:
        return shape.scaled(height / shape.height)
    size = within(shape, limits)
    if not request.is_masked and not size.has_shape_of(shape):
        raise InputError(
            f"The reference is {shape}, which is too thin for an output with sides from {LEAST_SIDE} to "
            f"{limits.max_side}. Give a size.",
            param=picture_param(request, shaping_picture(architecture, request)),
        )
    return size


def _shared_grid(
    architecture: Architecture, request: Request, shape: Size, size: Size, limits: Limits
) -> Size | None:
    """The grid of both an edit and its reference, so that nothing shifts. None if their shapes differ."""
    multiple = architecture.size_multiple
    least_pixels = architecture.least_reference_pixels
    keeps_shape = size.has_shape_of(shape)
    if not keeps_shape and not request.is_masked:
        return None
    if request.draw_size:
        return _given_grid(architecture, request, limits)
    if asked_size(request) == (None, None):
        grid = within(architecture.reference_size(request, shape), limits).floored(multiple)
    elif keeps_shape:
        grid = size.ceiled(multiple)
    else:  # Under a mask the output has the photo's shape, so only the area counts.
        grid = within(fit(shape, math.isqrt(size.pixels)), limits).floored(multiple)
    if grid.pixels < least_pixels:
        return fit(shape, architecture.least_resolution, least_pixels)
    return grid


def _given_grid(architecture: Architecture, request: Request, limits: Limits) -> Size:
    multiple = architecture.size_multiple
    grid = drawn_size(architecture, request)
    if grid != grid.floored(multiple) or min(grid) < LEAST_SIDE:
        raise refusal(request, "draw_size", f"its sides must be multiples of {multiple}, from {LEAST_SIDE}")
    if grid.pixels < architecture.least_reference_pixels:
        raise refusal(request, "draw_size", f"it needs {architecture.least_reference_pixels:,} pixels")
    smallest_output = Size(*(side - multiple + 1 for side in grid))
    if not _is_allowed(smallest_output, limits):
        raise refusal(request, "draw_size", "that is more than the largest output needs")
    return grid


def within(size: Size, limits: Limits) -> Size:
    """The nearest size that the limits allow. It keeps this shape, unless that is too thin for them."""
    growth = max(1, LEAST_SIDE / min(size))
    factor = min(growth, limits.max_side / max(size), math.sqrt(limits.max_output_pixels / size.pixels))
    scaled = size.scaled(factor)
    if scaled.pixels > limits.max_output_pixels:  # It was rounded up.
        scaled = Size(*(int(side * factor) for side in size))
    return Size(*(max(LEAST_SIDE, side) for side in scaled))


def _is_allowed(size: Size, limits: Limits) -> bool:
    return max(size) <= limits.max_side and size.pixels <= limits.max_output_pixels


def _check_output(request: Request, size: Size, field: str, limits: Limits) -> None:
    """`field` is the one to blame if the request gives no size."""
    if min(size) >= LEAST_SIDE and _is_allowed(size, limits):
        return
    sides = ("width", "height") if size.width >= size.height else ("height", "width")
    given = (name for name in ("size", "aspect_ratio", *sides) if getattr(request, name) is not None)
    field = next(given, field)
    raise InputError(
        f"input.{field} makes the output {size}, but its sides must be from {LEAST_SIDE} to "
        f"{limits.max_side}, and its area at most {limits.max_output_pixels / 1e6:g} megapixels.",
        param=f"input.{field}",
    )
