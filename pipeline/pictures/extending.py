"""Puts a picture on a larger canvas, and marks the new part as the one to draw."""

import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from PIL import Image

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.pictures.masks import Inpainting, Mask
from inkmill.pipeline.pictures.sizes import MAX_ASPECT, Size, parse_ratio, parse_size
from inkmill.pipeline.validation import shown

_PARAM = "input.extend"


def parse_extent(text: str) -> Size | Fraction:
    with suppress(ValueError):
        return parse_size(text)
    with suppress(ValueError):
        return parse_ratio(text)
    raise ValueError('should be a ratio such as "4:5", or a size such as "1600x2000"')


def canvas_size(shape: Size, extend: str, max_pixels: float = math.inf) -> Size:
    """The size that is asked for, or the least of that ratio which holds `shape`. Raises InputError."""
    size = parse_extent(extend)
    if isinstance(size, Fraction):
        size = Size(
            max(shape.width, round(shape.height * size)), max(shape.height, round(shape.width / size))
        )
    if size.width < shape.width or size.height < shape.height:
        fault = f"the picture is {shape}, which does not fit. Give a larger size, or a ratio as in 4:5"
    elif size.pixels > max_pixels or max(size) > MAX_ASPECT * min(size):
        fault = (
            f"that makes a canvas of {size}. It may have {max_pixels / 1e6:g} megapixels, and be "
            f"{MAX_ASPECT} times as long as it is wide"
        )
    else:
        return size
    raise InputError(f"{_PARAM} is {shown(extend)}, but {fault}.", param=_PARAM)


def extended(picture: Image.Image, mask: Mask | None, extend: str) -> Inpainting:
    """What `mask` marks within the picture is drawn too."""
    size = canvas_size(Size(*picture.size), extend)
    corner = ((size.width - picture.width) // 2, (size.height - picture.height) // 2)
    mask = mask or Mask(Image.new("L", picture.size), "white")
    canvas = Image.new("RGBA", size, (255, 255, 255, 0 if mask.is_cutout else 255))
    canvas.paste(picture, corner)
    marked = Image.new("L", size, 255)
    marked.paste(mask.marked, corner)
    return Inpainting(canvas, replace(mask, marked=marked))
