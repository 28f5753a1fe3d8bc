"""Reads a picture however it was saved, and gives the pixels that a viewer shows."""

import io
import re
import sys
from contextlib import suppress
from dataclasses import dataclass

import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin

from inkmill.pipeline.errors import InputError, InputTooLarge
from inkmill.pipeline.pictures.coded_colour import UnknownColours, colour_codes
from inkmill.pipeline.pictures.colour import to_srgb
from inkmill.pipeline.pictures.damage import JPEG_END, garbled_form, with_jpeg_end
from inkmill.pipeline.pictures.inline import check_size
from inkmill.pipeline.pictures.sniff import other_kind, picture_format

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow refuses a PNG with over 1 MB of compressed notes, which an editor's history can outgrow.
PngImagePlugin.MAX_TEXT_CHUNK = 32 << 20

# Only these decoders ever see a caller's bytes. Some of Pillow's others start programs.
_DECODERS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
_ACCEPTED = "Send a PNG, JPEG, WebP, HEIC, AVIF, TIFF, BMP or GIF."
_UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """A decoded picture. `image` is upright RGBA in sRGB, with no metadata."""

    image: Image.Image
    warnings: list[str]
    seed: int | None = None  # If inkmill wrote the file, this is the seed that made it.


def read_picture(data: bytes, param: str, *, max_bytes: int, max_pixels: int) -> Picture:
    """Decode the file at `param` in a request, whatever its name or type said. Raises InputError."""
    check_size(len(data), param, max_bytes)
    opened = False
    try:
        with Image.open(io.BytesIO(data), formats=_DECODERS) as file:
            opened = True
            _check_pixels(file, param, max_pixels)
            if form := garbled_form(file):
                message = (
                    f"{param} is a TIFF file in a form that cannot be read here ({form}). Save it as a PNG."
                )
                raise InputError(message, param=param, code="invalid_image")
            remarks = _load_first_frame(file)
            image, assumptions = to_srgb(file, colour_codes(file, data))
            orientation = _orientation(file)
            seed = _seed(file)
    except InputError:
        raise
    except UnknownColours as fault:
        raise InputError(f"{param} {fault}.", param=param, code="invalid_image") from None
    except Image.DecompressionBombError:
        raise InputTooLarge(
            f"{param} has more than the {max_pixels:,} pixels allowed.", param=param
        ) from None
    except Exception as failure:  # Decoders raise all kinds, from SyntaxError to struct.error.
        is_unended_jpeg = opened and picture_format(data) == "JPEG" and not data.endswith(JPEG_END)
        if is_unended_jpeg and (mended := with_jpeg_end(data)):
            return read_picture(mended, param, max_bytes=len(mended), max_pixels=max_pixels)
        raise InputError(f"{param} {_fault(data)}", param=param, code="invalid_image") from failure
    image = image if orientation is None else image.transpose(orientation)
    image.info = {}
    return Picture(image, [f"{param} {remark}." for remark in remarks + assumptions], seed)


def reread_picture(data: bytes, param: str) -> Image.Image:
    """Decode a file on a worker. No limit applies, because the API has already checked the file."""
    return read_picture(data, param, max_bytes=len(data), max_pixels=sys.maxsize).image


def _check_pixels(file: Image.Image, param: str, max_pixels: int) -> None:
    if file.width * file.height > max_pixels:
        raise InputTooLarge(
            f"{param} is {file.width}x{file.height}, or {file.width * file.height / 1e6:,.1f} megapixels, "
            f"but a picture may be at most {max_pixels / 1e6:,g} megapixels.",
            param=param,
        )


def _load_first_frame(file: Image.Image) -> list[str]:
    remarks = []
    # A phone's JPEG keeps its gain map or depth map as a second frame, which no viewer shows.
    if file.format != "MPO" and getattr(file, "is_animated", False):
        several = "has several pictures" if file.format in ("TIFF", "HEIF") else "is an animation"
        which = "the main one" if file.format == "HEIF" else "the first frame"
        remarks.append(f"{several}, and only {which} was used")
        if file.info.get("default_image"):  # An APNG may begin with a still for viewers that cannot animate.
            file.seek(1)
    file.load()
    return remarks


def _orientation(file: Image.Image) -> Image.Transpose | None:
    """What makes a loaded picture upright. The TIFF and HEIF decoders have already made theirs."""
    with suppress(Exception):  # If its EXIF block is damaged, viewers show a photo as it is stored.
        exif = Image.Exif()  # `getexif` would fall back on an XMP tag that browsers ignore.
        exif.load(file.info.get("exif", b""))
        return _UPRIGHT.get(exif.get(ExifTags.Base.Orientation))
    return None


def _seed(file: Image.Image) -> int | None:
    xmp = file.info.get("xmp")
    found = re.search(rb"<inkmill:Seed>([0-9]{1,19})<", xmp) if isinstance(xmp, bytes) else None
    return int(found[1]) if found else None


def _fault(data: bytes) -> str:
    if not data:
        return f"is an empty file. {_ACCEPTED}"
    if name := picture_format(data):
        damaged = f"is a truncated or damaged {name} file ({len(data):,} bytes)"
        if name in ("TIFF", "BMP"):  # The decoder fails on their rare forms just as it does on damage.
            return f"{damaged}, or one in a rare form that cannot be read here. Save it as a PNG."
        return f"{damaged}. Save or upload it again."
    return f"is {other_kind(data)}, not a picture that can be read. {_ACCEPTED}"
