"""Reads and applies masks. A model takes one only as a hint, so the original is pasted back around it."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.pictures.mask_reading import (
    BRIGHT,
    MEANINGS,
    MaskConvention,
    MaskMode,
    marked_by,
    sensible_readings,
)
from inkmill.pipeline.pictures.write import on_white, resized

PARAM = "input.mask"
_FEATHER = 1 / 256  # An edit's soft edge is this share of the picture's shorter side.
_DRIFT = 6  # A model may move a colour that it leaves alone by this many levels.
_SHAPE_TOLERANCE = 0.02
_SOLID = 250  # Tools that remove a background leave the subject's alpha a little short of 255.
_SLIVER_PIXELS = 3  # A thin line keeps this width when its mask is scaled down.


@dataclass(frozen=True)
class Mask:
    """The part of a picture that may change, and how the mask's file was read to find it."""

    marked: Image.Image  # It has the picture's size, with 255 where that may change and 0 elsewhere.
    reading: MaskConvention
    is_cutout: bool = False  # The picture's own transparency is the mask.

    @property
    def share(self) -> float:
        """The share of the picture that is marked, to three significant digits."""
        return float(f"{np.asarray(self.marked).mean() / 255:.3g}")


def read_mask(mask: Image.Image, picture: Image.Image, mode: MaskMode, warnings: list[str]) -> Mask:
    """Find the part of `picture` that an RGBA `mask` marks, and add to `warnings`. Raises InputError."""
    if mode in ("auto", "clear", "prefer_clear") and _is_clear_in_part(picture) and mask == picture:
        return cutout_mask(picture)
    if mask.size != picture.size:
        sizes = "{} is {}x{}, and the first reference {}x{}".format(PARAM, *mask.size, *picture.size)
        if abs(mask.width * picture.height / (mask.height * picture.width) - 1) > _SHAPE_TOLERANCE:
            raise InputError(f"{sizes}, but they must have the same shape.", param=PARAM)
        warnings.append(f"{sizes}, so the mask was scaled.")
    reading = _choose_reading(mask, picture, mode)
    region = marked_by(mask, reading)
    if not region.any():
        lightest = np.asarray(mask.convert("L")).max()
        if reading == "white" and 0 < lightest < BRIGHT:
            raise InputError(
                f"{PARAM} is too dark: its brightest pixel is {lightest} of 255, and a mark needs {BRIGHT}. "
                "Make it white where the edit goes.",
                param=PARAM,
            )
        raise InputError(
            f"{PARAM} marks nothing: it was read for {MEANINGS[reading]}, and has none. "
            "Make it white, or alpha 0, where the edit goes, or set mask_mode.",
            param=PARAM,
        )
    return Mask(scale(Image.fromarray(region).convert("L"), picture.size), reading)


def cutout_mask(picture: Image.Image) -> Mask:
    """All that shows through a picture, its soft edges too. Raises InputError."""
    if not _is_clear_in_part(picture):
        raise InputError(
            'input.mask_mode is "cutout", but the picture has no transparent part. Remove its background, '
            "and save it as a PNG or a WebP.",
            param="input.mask_mode",
        )
    return Mask(picture.getchannel("A").point(lambda alpha: 255 * (alpha < _SOLID)), "clear", is_cutout=True)


def _is_clear_in_part(picture: Image.Image) -> bool:
    return bool(np.asarray(picture.getchannel("A")).min() < 128)


def _choose_reading(mask: Image.Image, picture: Image.Image, mode: MaskMode) -> MaskConvention:
    if mode != "auto" and mode != "prefer_clear":
        return mode
    readings = sensible_readings(mask, picture)
    if not readings:
        raise InputError(
            f"{PARAM} is an opaque copy of the first reference. Erase the part to change and save it as a "
            'PNG, or send white on black. To change its bright pixels, set mask_mode to "white".',
            param=PARAM,
        )
    if len(readings) > 1 and (mode == "auto" or "clear" not in readings):
        choices = " or ".join(
            f'to "{each}" for {MEANINGS[each]} ({marked_by(mask, each).mean():.1%} of the picture)'
            for each in readings
        )
        raise InputError(f"{PARAM} can be read in two ways. Set mask_mode {choices}.", param=PARAM)
    return readings[0]


def scale(marked: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Resize a mask, keeping its edges hard. A line that would vanish at the new size is widened."""
    scaled = harden(marked.resize(size, Image.Resampling.BILINEAR))
    if size[0] >= marked.width and size[1] >= marked.height:
        return scaled
    touched = Image.fromarray(np.asarray(marked.convert("F").resize(size, Image.Resampling.BOX)) > 0)
    lost = ImageChops.subtract(touched.convert("L"), _widen(scaled, 2))
    return ImageChops.lighter(scaled, _widen(lost, _SLIVER_PIXELS // 2))


def _widen(region: Image.Image, pixels: int) -> Image.Image:
    return region.filter(ImageFilter.BoxBlur(pixels)).point(lambda value: 255 * (value > 0))


def harden(grey: Image.Image) -> Image.Image:
    return grey.point(lambda value: 255 * (value >= 128))


@dataclass(frozen=True)
class Inpainting:
    """A picture, and the part of it that an edit may change."""

    original: Image.Image
    mask: Mask

    @property
    def marked(self) -> Image.Image:
        return self.mask.marked

    @property
    def seen(self) -> Image.Image:
        """What the model is shown. One that can draw transparency would keep a cut-out's."""
        return on_white(self.original).convert("RGBA") if self.mask.is_cutout else self.original

    def hint(self, size: tuple[int, int]) -> Image.Image:
        """The mask as the model takes it: one more reference, which is white where the edit goes."""
        return scale(self.marked, size).convert("RGBA")

    def paste(self, generated: Image.Image) -> Image.Image:
        """Put the edit into the original, so that no pixel outside the mask changes.

        The edge fades inwards to hide a seam, but not where the edit changed the picture: that would leave
        a ring of what it replaced.
        """
        size = self.original.size
        if self.mask.is_cutout:  # Its own soft edge lies over the new background.
            return Image.alpha_composite(Image.fromarray(resized(np.asarray(generated), size)), self.original)
        blur = ImageFilter.GaussianBlur(max(0.5, min(size) * _FEATHER))
        blurred = self.marked.filter(blur)
        feathered = blurred.point(lambda value: max(64, 2 * value - 255))
        # A thin line is all edge, and feathering would leave little of its edit. So it gets the edit whole.
        cores = blurred.point(lambda value: 255 * (value >= 192))
        thin = cores.filter(blur).point(lambda value: 255 * (value == 0))
        # Premultiplied, or the colour that lies under clear pixels would bleed into the edge.
        new = Image.fromarray(resized(np.asarray(generated), size)).convert("RGBa")
        old = self.original.convert("RGBa")
        difference = reduce(ImageChops.lighter, ImageChops.difference(new, old).split())
        changed = difference.point(lambda levels: 255 * (levels - _DRIFT) // _DRIFT)
        weight = ImageChops.darker(reduce(ImageChops.lighter, (feathered, thin, changed)), self.marked)
        blended = Image.composite(new, old, weight).convert("RGBA")
        return Image.composite(blended, self.original, self.marked)
