"""A picture's size: in pixels, in tokens, and in the ways that people type it."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.validation import shown

TOKEN_PIXELS = 16  # One of a transformer's tokens covers a square with this side.
LEAST_SIDE = 32
REFERENCE_MULTIPLE = 32  # References and aspect ratios are fitted to multiples of this.
MAX_ASPECT = 200  # The vision encoder takes no thinner picture.
_SHAPE_TOLERANCE = 0.01  # Ratios that differ by no more than this share count as one.

# The sizes that Qwen-Image-2.1 was trained at for a resolution of 2048. Their transposes are native too.
_NATIVE_RESOLUTION = 2048
_NATIVE = {(1, 1): (2048, 2048), (4, 3): (2400, 1792), (3, 2): (2528, 1696), (16, 9): (2752, 1536)}
_NATIVE |= {ratio[::-1]: size[::-1] for ratio, size in _NATIVE.items()}
NATIVE_RATIOS = tuple(f"{width}:{height}" for width, height in _NATIVE)

_RATIO = re.compile(r"\s*([0-9]{1,5}(?:\.[0-9]{1,3})?)\s*[:/xX]\s*([0-9]{1,5}(?:\.[0-9]{1,3})?)\s*")
_SIZE = re.compile(r"\s*([0-9]{1,6})\s*[xX\N{MULTIPLICATION SIGN}*]\s*([0-9]{1,6})\s*")


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def pixels(self) -> int:
        return self.width * self.height

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of tokens."""
        return self.height // TOKEN_PIXELS, self.width // TOKEN_PIXELS

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    def floored(self, multiple: int = REFERENCE_MULTIPLE) -> "Size":
        return Size(*(side // multiple * multiple for side in self))

    def ceiled(self, multiple: int = REFERENCE_MULTIPLE) -> "Size":
        return Size(*(math.ceil(side / multiple) * multiple for side in self))

    def scaled(self, factor: float) -> "Size":
        return Size(*(round(side * factor) for side in self))

    def has_shape_of(self, other: "Size") -> bool:
        """Whether their ratios agree within 1%, or as nearly as whole pixels allow."""
        error = self.width * other.height / (self.height * other.width) - 1
        return abs(error) <= max(_SHAPE_TOLERANCE, 1 / min(self))


def fit(shape: Size, resolution: int, least_pixels: int = 0) -> Size:
    """The size of this shape whose area is nearest to `resolution` squared, in multiples of 32."""
    ratio = shape.width / shape.height
    width = math.sqrt(resolution * resolution * ratio)
    exact = (width, width / ratio)
    size = Size(*(max(1, round(side / REFERENCE_MULTIPLE)) * REFERENCE_MULTIPLE for side in exact))
    # The vision processor would enlarge a smaller one for the encoder alone, and the two grids would clash.
    while size.pixels < least_pixels:
        grown = (
            Size(size.width + REFERENCE_MULTIPLE, size.height),
            Size(size.width, size.height + REFERENCE_MULTIPLE),
        )
        size = min(grown, key=lambda size: abs(math.log(size.width / size.height / ratio)))
    return size


def size_for_ratio(ratio: Fraction, resolution: int) -> Size:
    shape = ratio.as_integer_ratio()
    if resolution == _NATIVE_RESOLUTION and shape in _NATIVE:
        return Size(*_NATIVE[shape])
    return fit(Size(*shape), resolution)


def with_ratio(size: Size, ratio: Fraction) -> Size:
    """`size` if it has this ratio within 1%, and otherwise the most of it that has."""
    if abs(size.width / size.height / ratio - 1) <= _SHAPE_TOLERANCE:
        return size
    shape = Size(*ratio.as_integer_ratio())
    short_side = min(shape) * min(size.width / shape.width, size.height / shape.height)
    # The long side follows from the short one, because rounding it does the ratio less harm.
    return shape.scaled(max(LEAST_SIDE, round(short_side)) / min(shape))


def parse_size(text: str) -> Size:
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError('should be a width and a height, such as "1024x768"')
    return Size(int(match[1]), int(match[2]))


def read_size(size: str | None, width: int | None, height: int | None) -> tuple[int | None, int | None]:
    """The width and height that these three fields of an input give between them."""
    if size is None:
        return width, height
    try:
        parsed = parse_size(size)
    except ValueError as error:
        raise InputError(f"input.size is {shown(size)}, but {error}.", param="input.size") from None
    for field, given, side in zip(Size._fields, (width, height), parsed, strict=True):
        if given not in (None, side):
            message = f"input.size is {shown(size)}, but input.{field} is {given}. Give one or the other."
            raise InputError(message, param="input.size")
    return parsed


def parse_ratio(text: str) -> Fraction:
    """The width divided by the height."""
    match = _RATIO.fullmatch(text)
    if not match or not float(match[1]) * float(match[2]):
        raise ValueError('should be two numbers above 0, such as "16:9"')
    return Fraction(match[1]) / Fraction(match[2])
