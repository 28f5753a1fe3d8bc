"""Masks that hold. The model only takes one as a hint, so the original is pasted back around the edit."""

from dataclasses import dataclass

from PIL import Image, ImageChops, ImageFilter

from inkmill.pipeline.errors import InputError

PARAM = "input.mask"
_FEATHER = 1 / 256  # of the picture's shorter side
_SHAPE_TOLERANCE = 0.02


def read_mask(mask: Image.Image, size: tuple[int, int], warnings: list[str]) -> Image.Image:
    """At `size`, 255 where the picture may change and else 0. Clear pixels mark it, or else white ones."""
    if mask.size != size:
        sizes = "{} is {}x{}, and the first reference {}x{}".format(PARAM, *mask.size, *size)
        if abs(mask.width * size[1] / (mask.height * size[0]) - 1) > _SHAPE_TOLERANCE:
            raise InputError(f"{sizes}, but they must have the same shape.", param=PARAM)
        warnings.append(f"{sizes}, so the mask was scaled.")
    clear, white = ImageChops.invert(harden(mask.getchannel("A"))), harden(mask.convert("L"))
    if clear.getbbox() and ImageChops.lighter(clear, white).getextrema() == (255, 255):
        warnings.append(f"{PARAM} has only clear and white pixels. The clear ones mark the edit.")
    marked = harden((clear if clear.getbbox() else white).resize(size, Image.Resampling.BILINEAR))
    if not marked.getbbox():
        raise InputError(
            f"{PARAM} marks nothing: make it white, or alpha 0, where the edit goes.", param=PARAM
        )
    return marked


def harden(grey: Image.Image) -> Image.Image:
    return grey.point(lambda value: 255 * (value >= 128))


@dataclass(frozen=True)
class Inpainting:
    original: Image.Image
    marked: Image.Image

    def hint(self, size: tuple[int, int]) -> Image.Image:
        """As the model wants it: one more reference, hard-edged, white where the edit goes."""
        return harden(self.marked.resize(size, Image.Resampling.BILINEAR)).convert("RGBA")

    def paste(self, generated: Image.Image) -> Image.Image:
        """The edge is feathered inwards, so no pixel outside the mask changes."""
        size = self.original.size
        blurred = self.marked.filter(ImageFilter.GaussianBlur(max(0.5, min(size) * _FEATHER)))
        weight = ImageChops.darker(blurred.point(lambda value: max(64, 2 * value - 255)), self.marked)
        # Premultiplied, or the colour that lies under clear pixels would bleed into the edge.
        new = generated.convert("RGBa").resize(size, Image.Resampling.LANCZOS)
        blended = Image.composite(new, self.original.convert("RGBa"), weight).convert("RGBA")
        return Image.composite(blended, self.original, self.marked)
