"""The size that a request generates."""

from collections.abc import Sequence

from inkmill.pipeline.diffusion.request import Request, parse_ratio
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.families.qwen_image_21.config import SLOT_PIXELS
from inkmill.pipeline.family import Limits
from inkmill.pipeline.pictures.sizes import Size, read_size, size_for_ratio


def asked_size(request: Request) -> tuple[int | None, int | None]:
    """The width and height that a request gives, in whichever of the three ways."""
    given = [field for field in ("size", "width", "height") if getattr(request, field) is not None]
    if request.aspect_ratio is not None:
        if given:
            raise InputError(
                f"input.aspect_ratio and input.{given[0]} both set the size. Give one or the other.",
                param="input.aspect_ratio",
            )
        return size_for_ratio(parse_ratio(request.aspect_ratio), request.resolution)
    return read_size(request.size, request.width, request.height)


def generated_size(request: Request, references: Sequence[Size], limits: Limits) -> Size:
    """An edit lands shifted unless it has its reference's grid: the last's, or under a mask the first's."""
    width, height = asked_size(request)
    leading = 0 if request.mask is not None else len(references) - 1
    default = references[leading] if references else Size(request.resolution, request.resolution)
    asked = Size(default.width if width is None else width, default.height if height is None else height)
    size = asked.floored()
    fits = (
        min(size) >= SLOT_PIXELS and max(size) <= limits.max_side and size.pixels <= limits.max_output_pixels
    )
    if fits or request.output == "text":
        return size
    if width is None and height is None:
        field = f"images[{leading}]" if references else "resolution"
    elif request.size or request.aspect_ratio:
        field = "size" if request.size else "aspect_ratio"
    else:
        field = "width" if asked.width >= asked.height else "height"
    raise InputError(
        f"input.{field} makes the output {asked}, but its sides must be from {SLOT_PIXELS} to "
        f"{limits.max_side}, and its area at most {limits.max_output_pixels / 1e6:g} megapixels.",
        param=f"input.{field}",
    )
