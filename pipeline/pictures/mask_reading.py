"""Finds which pixels of a mask's file mark the edit. Tools disagree: they may be white, clear or painted."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Reading = Literal["white", "clear", "painted"]
MaskMode = Literal["auto", Reading]
Pixels = NDArray[np.uint8]
Region = NDArray[np.bool_]

MEANINGS: dict[Reading, str] = {
    "white": "the bright pixels",
    "clear": "the transparent pixels",
    "painted": "the opaque pixels",
}
_SAMPLE_SIDE = 512  # Colours are judged on a sample of the pixels.
_NOISE = 24  # the levels by which lossy compression may move a colour
_MOST = 0.8  # of some pixels, which leaves room for soft edges
_STRAY_SHARE = 0.0005


def marked_by(mask: Image.Image, reading: Reading) -> Region:
    """The pixels of an RGBA mask that may change."""
    alpha = np.asarray(mask.getchannel("A"))
    if reading == "clear":
        return alpha < 128
    painted: Region = alpha > alpha.max() // 2  # A brush may be translucent.
    if reading == "painted":
        return painted
    return painted & (np.asarray(mask.convert("L")) >= 128)


def plain_reading(mask: Image.Image) -> Reading:
    """OpenAI's if any pixel is clear, and otherwise that of most other tools."""
    return "clear" if marked_by(mask, "clear").any() else "white"


def sensible_readings(mask: Image.Image, picture: Image.Image) -> list[Reading]:
    """The reading to take, and then any other that would make sense too."""
    clear = marked_by(mask, "clear")
    if not clear.any():
        return ["white"]
    if clear.all():
        lowest, highest = mask.getchannel("A").getextrema()
        return ["clear"] if lowest == highest else ["painted"]

    size = min(mask.width, _SAMPLE_SIDE), min(mask.height, _SAMPLE_SIDE)
    sample = _sample(mask, size)
    opaque = sample[..., 3] >= 128
    colours = sample[opaque][:, :3].astype(int)
    beneath = _sample(picture, size)[opaque][:, :3]
    if not opaque.any():  # The strokes are too thin to be in the sample.
        return ["clear", "painted"]
    if _mostly(np.abs(colours - beneath).max(axis=1) < _NOISE):
        return ["clear"]  # It is the picture itself, with a part erased.

    black = colours.max(axis=1) < _NOISE
    white = colours.min(axis=1) > 255 - _NOISE
    if black.any() and white.any() and _mostly(black | white):
        return ["white"] if _is_stray(clear) else ["clear", "white"]
    if clear.mean() < 0.5:  # a sheet with a hole in it, as OpenAI's masks are
        is_plain = _mostly(np.abs(colours - np.median(colours, axis=0)).max(axis=1) < _NOISE)
        return ["clear", "painted"] if is_plain and not _mostly(black) else ["clear"]
    is_vivid = _mostly(np.ptp(colours, axis=1) > 4 * _NOISE)
    return ["painted"] if is_vivid else ["clear", "painted"]


def _sample(image: Image.Image, size: tuple[int, int]) -> Pixels:
    return np.asarray(image.resize(size, Image.Resampling.NEAREST))


def _mostly(truths: Region) -> bool:
    return bool(truths.mean() >= _MOST)


def _is_stray(region: Region) -> bool:
    """Whether it is a few specks, or is nowhere three pixels thick, like the seam along a canvas's edge."""
    rows = region[:-2] & region[1:-1] & region[2:]
    squares = rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:]
    return bool(region.mean() <= _STRAY_SHARE or not squares.any())
