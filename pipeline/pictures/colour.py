"""Brings any decoded picture to 8-bit sRGB with straight alpha."""

import io

import numpy as np
from PIL import Image, ImageCms, TiffImagePlugin

from inkmill.pipeline.pictures.coded_colour import Codes, UnknownColours, from_codes

_DEEP_GREY = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")
_UNSIGNED, _SIGNED = 1, 2  # Values of TIFF's tag SampleFormat.
_STRAY_SHARE = 0.05  # This share of a deep picture may lie beyond black and white.


def to_srgb(image: Image.Image, codes: Codes | None) -> tuple[Image.Image, list[str]]:
    """The RGBA pixels that a viewer shows, and what had to be assumed on the way. Raises UnknownColours."""
    _refuse_signed_samples(image)
    info = image.info
    if image.mode in _DEEP_GREY:
        image = _eight_bit(image)
    if image.mode == "LAB":
        return _convert(image, ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB"))).convert("RGBA"), []
    plain = image.convert("RGBA")
    if codes:
        return from_codes(plain, codes), []
    if not info.get("icc_profile"):
        return _apply_gamma(plain, None if "srgb" in info else info.get("gamma")), []
    try:
        return _apply_profile(image, plain, info["icc_profile"]), []
    except (ImageCms.PyCMSError, OSError, TypeError, ValueError):
        return plain, ["has a colour profile that cannot be used, so its colours were taken as sRGB"]


def _refuse_signed_samples(image: Image.Image) -> None:
    """Programs disagree on whether their 0 is black or grey. Those of 32 bits mostly hold 16 unsigned."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return
    tags = image.tag_v2
    if _SIGNED in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) and tags[TiffImagePlugin.BITSPERSAMPLE] != (32,):
        raise UnknownColours("has signed samples, which do not say what is black. Save it as a PNG")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey down to 8 bits. Pillow's own conversion would clip it at 255."""
    values = np.asarray(image)
    white = 1.0 if image.mode == "F" else 65535.0
    inverted = False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        inverted = image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        if image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
            white = 2.0 ** image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] - 1
            values = values.astype(np.uint32)  # Pillow holds 32 bits as signed.
    is_beyond = ((values < -white / 255) | (values > white * 1.01)).mean() > _STRAY_SHARE
    is_lost_in_black = image.mode == "I" and 0 < values.max() <= white / 255
    if is_beyond or is_lost_in_black:
        raise UnknownColours(
            f"has samples from {np.nanmin(values):g} to {np.nanmax(values):g}, but in its format 0 is black "
            f"and {white:,.0f} is white. Save it as a PNG"
        )
    levels = np.nan_to_num(values.astype(np.float32) * np.float32(255 / white) + 0.5).clip(0, 255)
    grey = Image.fromarray(255 - levels.astype(np.uint8) if inverted else levels.astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _apply_profile(image: Image.Image, plain: Image.Image, icc: bytes) -> Image.Image:
    profile = ImageCms.ImageCmsProfile(io.BytesIO(icc))
    space = profile.profile.xcolor_space.strip()
    if space == "RGB" and _is_srgb(profile):
        return plain
    if space == "GRAY" and _is_grey(plain):
        # Level by level, because the library's fast path is coarse in the shadows.
        ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
        levels = _convert(ramp, profile, ImageCms.Flags.NOOPTIMIZE).getchannel("G").tobytes()
        return plain.point([*levels * 3, *range(256)])
    converted = _convert(image if image.mode == "CMYK" else plain.convert("RGB"), profile)
    converted.putalpha(plain.getchannel("A"))
    return converted


def _is_grey(image: Image.Image) -> bool:
    """Judge by the pixels and not by the mode, because Pillow opens 16-bit grey with alpha as RGBA."""
    pixels = np.asarray(image)
    return bool((pixels[..., :2] == pixels[..., 1:3]).all())


def _is_srgb(profile: ImageCms.ImageCmsProfile) -> bool:
    """Whether it is one of the many sRGB profiles. Converting between those would only add noise."""
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    moved = np.asarray(_convert(Image.fromarray(cube), profile)).astype(int) - cube
    return bool(np.abs(moved).max() <= 4 and np.abs(moved).mean() < 0.5)


def _convert(
    image: Image.Image, profile: ImageCms.ImageCmsProfile, flags: ImageCms.Flags = ImageCms.Flags.NONE
) -> Image.Image:
    transform = ImageCms.buildTransform(
        profile, ImageCms.createProfile("sRGB"), image.mode, "RGB", flags=flags
    )
    return transform.apply(image)


def _apply_gamma(image: Image.Image, gamma: object) -> Image.Image:
    """Apply a PNG's gAMA chunk, unless it has the usual 1/2.2, which viewers read as sRGB."""
    if not isinstance(gamma, float) or not 0.1 < gamma < 10 or abs(gamma * 2.2 - 1) < 0.05:
        return image
    light = np.linspace(0, 1, 256) ** (1 / gamma)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return image.point([round(255 * level) for level in encoded] * 3 + list(range(256)))
