"""Finds which pixels of a mask's file mark the edit. Tools disagree: they may be white, clear or painted."""

from functools import reduce
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageChops

MaskConvention = Literal["white", "clear", "painted"]
MaskMode = Literal["auto", MaskConvention, "prefer_clear"]
Colours = NDArray[np.int16]  # a row of red, green and blue for each pixel
Region = NDArray[np.bool_]

MEANINGS: dict[MaskConvention, str] = {
    "white": "the bright pixels",
    "clear": "the transparent pixels",
    "painted": "the painted pixels",
}
_SAMPLE_PIXELS = 2**16  # A region's colours are judged on about this many of its pixels.
BRIGHT = 128  # A grey is marked from this level up.
_NOISE = 24  # Lossy compression may move a colour by this many levels.
_MOST = 0.8  # This share counts as all of a region, which leaves room for soft edges.
_PHOTO_SHARE = 0.1  # A mask has no more mid-tones than this in common with its picture.
_SMALL_HOLE = 0.1  # Nobody paints all of a picture but so small a share.
_STRAY_SHARE = 0.0005  # Clear pixels that cover no more of a mask than this may be an accident.


def marked_by(mask: Image.Image, reading: MaskConvention) -> Region:
    """The pixels of an RGBA mask that may change."""
    alpha = np.asarray(mask.getchannel("A"))
    if reading == "clear":
        lowest = min(int(alpha.min()), 255 - 2 * _NOISE)  # An eraser may be translucent.
        return alpha <= (lowest + 255) // 2
    painted: Region = alpha > alpha.max() // 2  # A brush may be translucent.
    coloured = painted & _coloured(mask)
    if reading == "painted":  # On an opaque sheet, only its colour tells a stroke from the ground.
        return coloured if coloured.any() and _is_stray(~painted) else painted
    bright = painted & (np.asarray(mask.convert("L")) >= BRIGHT)
    return bright | coloured if _is_on_black(mask, painted & ~coloured) else bright


def _coloured(mask: Image.Image) -> Region:
    channels = mask.split()[:3]
    spread = ImageChops.subtract(reduce(ImageChops.lighter, channels), reduce(ImageChops.darker, channels))
    return np.asarray(spread) > 4 * _NOISE


def _is_on_black(mask: Image.Image, ground: Region) -> bool:
    return bool(ground.any() and np.median(_sample(mask, ground)) < 2 * _NOISE)


def _opaque_readings(mask: Image.Image) -> list[MaskConvention]:
    """A coloured mark on white may be the part to change, or the part to keep."""
    coloured = _coloured(mask)
    if coloured.any() and not _is_on_black(mask, ~coloured):
        return ["white", "painted"]
    return ["white"]


def sensible_readings(mask: Image.Image, picture: Image.Image) -> list[MaskConvention]:
    """Each reading that makes sense, with `clear` first if it is one. Both images are RGBA."""
    picture = picture.resize(mask.size, Image.Resampling.NEAREST)
    clear = marked_by(mask, "clear")
    alpha = np.asarray(mask.getchannel("A"))
    if alpha.min() >= 128 and (clear.all() or not clear.any()):
        return [] if _is_the_photo(mask, picture) else _opaque_readings(mask)
    if clear.all():
        return ["clear"] if alpha.min() == alpha.max() else ["painted"]

    opaque = ~clear
    colours = _sample(mask, opaque)
    saturation = np.ptp(colours, axis=1)
    if _mostly(saturation < _NOISE) and _has_own_light_and_dark(mask, picture, opaque):
        return _opaque_readings(mask) if _is_stray(clear) else ["clear", "white"]

    is_one_colour = _alike(colours, np.median(colours, axis=0))
    is_copy = _alike(colours, _sample(picture, opaque))
    if clear.mean() < 0.5:
        # OpenAI's masks are the picture or a sheet, mostly black, with a hole. Any other patch of one colour
        # may be a broad stroke.
        is_black = _alike(colours, 0)
        is_sheet = _mostly(_rim(opaque)) and (is_black or clear.mean() < _SMALL_HOLE)
        may_be_strokes = is_one_colour and not is_sheet and (is_black or not is_copy)
        return ["clear", "painted"] if may_be_strokes else ["clear"]
    if is_copy:
        # This is a subject that was cut out, unless it is strokes in the colour of what lies beneath them.
        return ["clear", "painted"] if is_one_colour else ["clear"]
    is_vivid = _mostly(saturation > 4 * _NOISE)
    return ["painted"] if is_vivid else ["clear", "painted"]


def _is_the_photo(mask: Image.Image, picture: Image.Image) -> bool:
    """Whether an opaque mask is the picture itself, as after it was painted on or lost its alpha."""
    everywhere = np.ones((mask.height, mask.width), bool)
    colours = _sample(mask, everywhere)
    is_midtone = (colours.max(axis=1) > 2 * _NOISE) & (colours.min(axis=1) < 255 - 2 * _NOISE)
    if is_midtone.mean() <= _PHOTO_SHARE:
        return False
    is_copied = np.abs(colours - _sample(picture, everywhere)).max(axis=1) < _NOISE
    return bool(is_copied[is_midtone].mean() > 0.5)


def _rim(region: Region) -> Region:
    return np.concatenate([region[0], region[-1], region[:, 0], region[:, -1]])


def _has_own_light_and_dark(mask: Image.Image, picture: Image.Image, opaque: Region) -> bool:
    """Whether the mask has both bright and dark pixels, and they are not simply those of the picture.

    The two are compared apart, because a mask that is mostly black also matches a dark picture.
    """
    bright = opaque & marked_by(mask, "white")
    dark = opaque & ~bright
    if not (bright.any() and dark.any()):
        return False
    return not all(_alike(_sample(mask, shade), _sample(picture, shade)) for shade in (bright, dark))


def _sample(image: Image.Image, region: Region) -> Colours:
    """Colours from all over a region of an RGBA image, however thin the region is."""
    packed = np.asarray(image).view(np.uint32)[..., 0][region]
    step = max(1, len(packed) // _SAMPLE_PIXELS)
    channels = packed[::step, None].copy().view(np.uint8)
    return channels[:, :3].astype(np.int16)


def _alike(colours: Colours, others: ArrayLike) -> bool:
    return _mostly(np.abs(np.subtract(colours, others)).max(axis=1) < _NOISE)


def _mostly(truths: Region) -> bool:
    return bool(truths.mean() >= _MOST)


def _is_stray(region: Region) -> bool:
    """Whether it is a few specks, or is nowhere three pixels thick, like the seam along a canvas's edge."""
    rows = region[:-2] & region[1:-1] & region[2:]
    squares = rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:]
    return bool(region.mean() <= _STRAY_SHARE or not squares.any())
