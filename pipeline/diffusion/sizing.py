"""The size that a request draws."""

from collections.abc import Sequence

from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.request import Request
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Limits
from inkmill.pipeline.pictures.sizes import LEAST_SIDE, Size, parse_ratio, read_size, size_for_ratio


def asked_size(request: Request) -> tuple[int | None, int | None]:
    """The width and height that a request gives, in whichever of the three ways."""
    given = [field for field in ("size", "width", "height") if getattr(request, field) is not None]
    if request.aspect_ratio is not None:
        if given:
            raise InputError(
                f"input.aspect_ratio and input.{given[0]} both set the size. Give one or the other.",
                param="input.aspect_ratio",
            )
        ratio = parse_ratio(request.aspect_ratio)
        return request.trained_size(ratio) or size_for_ratio(ratio, request.resolution)
    return read_size(request.size, request.width, request.height)


def planned_size(
    architecture: Architecture, request: Request, references: Sequence[Size], limits: Limits
) -> Size:
    """The size that the job records. It is on the model's grid, unless `exact_size` keeps it as asked."""
    width, height = asked_size(request)
    default, field = architecture.default_size(request, references, limits)
    asked = Size(default.width if width is None else width, default.height if height is None else height)
    size = asked if request.exact_size else asked.floored(architecture.size_multiple)
    fits = (
        min(size) >= LEAST_SIDE and max(size) <= limits.max_side and size.pixels <= limits.max_output_pixels
    )
    if fits or request.output == "text":
        return size
    if request.size or request.aspect_ratio:
        field = "size" if request.size else "aspect_ratio"
    elif width is not None or height is not None:
        field = "width" if asked.width >= asked.height else "height"
    raise InputError(
        f"input.{field} makes the output {asked}, but its sides must be from {LEAST_SIDE} to "
        f"{limits.max_side}, and its area at most {limits.max_output_pixels / 1e6:g} megapixels.",
        param=f"input.{field}",
    )
