"""Colour spaces that a file names by H.273's codes: `cICP` in a PNG, and `nclx` in HEIC and AVIF."""

import io
import struct
from typing import NamedTuple

import numpy as np
import pillow_heif
from coloraide import Color
from numpy.typing import NDArray
from PIL import Image

# ColorAide's linear space for each code of primaries. Unspecified ones and BT.601's pass for sRGB's.
_PRIMARIES = dict.fromkeys((0, 1, 2, 5, 6, 7, 22), "srgb-linear") | {
    9: "rec2020-linear",
    11: "display-p3-linear",  # DCI-P3, whose white a viewer adapts to
    12: "display-p3-linear",
}
# A space with each code's transfer curve. Viewers show a still in one of video's usual curves as sRGB.
_CURVES = dict.fromkeys((0, 1, 2, 4, 6, 7, 13, 14, 15), "srgb") | {
    8: "srgb-linear",
    16: "rec2100-pq",
    18: "rec2100-hlg",
}
_KNEE = 0.8  # HDR's light is kept up to this share of white, and all above is eased into the rest.
_LIGHT_LEVELS = 4096
_STRIP_ROWS = 256  # A large photo is converted in strips, to save memory.


class UnknownColours(Exception):
    """Nothing says what colours a file's numbers stand for. The message follows the file's name."""


class Codes(NamedTuple):
    primaries: int
    transfer: int
    full_range: bool = True


def colour_codes(file: Image.Image, data: bytes) -> Codes | None:
    """A file's codes, unless it has none or its ICC profile outranks them."""
    if file.format == "PNG":
        return _png_codes(data)
    if file.format not in ("AVIF", "HEIF") or file.info.get("icc_profile"):
        return None
    # Pillow does not report an AVIF's codes. Its container is HEIC's, and this decodes no pixel.
    info = pillow_heif.open_heif(io.BytesIO(data)).info if file.format == "AVIF" else file.info
    if not (nclx := info.get("nclx_profile")):
        return None
    return Codes(nclx["color_primaries"], nclx["transfer_characteristics"])


def from_codes(image: Image.Image, codes: Codes) -> Image.Image:
    """An RGBA picture in sRGB. Raises UnknownColours."""
    if codes.primaries not in _PRIMARIES or codes.transfer not in _CURVES:
        raise UnknownColours(
            f"names a colour space that cannot be read here (primaries {codes.primaries}, transfer "
            f"{codes.transfer}). Save it in sRGB"
        )
    primaries = _PRIMARIES[codes.primaries]
    curve = _CURVES[codes.transfer]
    if (primaries, curve) == ("srgb-linear", "srgb") and codes.full_range:
        return image
    signals = np.arange(256) / 255 if codes.full_range else ((np.arange(256) - 16) / 219).clip(0, 1)
    light_of = _greys(signals, curve, "srgb-linear")
    matrix = np.array([Color(primaries, each).convert("srgb-linear").coords() for each in np.eye(3).tolist()])
    level_of = (
        (255 * _greys(np.linspace(0, 1, _LIGHT_LEVELS), "srgb-linear", "srgb")).round().astype(np.uint8)
    )
    is_hdr = light_of[-1] > 1.01

    pixels = np.array(image)
    for top in range(0, image.height, _STRIP_ROWS):
        strip = pixels[top : top + _STRIP_ROWS, :, :3]
        light = light_of[strip] @ matrix.astype(np.float32)
        if is_hdr:
            light = _tone_mapped(light)
        strip[:] = level_of[(light.clip(0, 1) * (_LIGHT_LEVELS - 1)).round().astype(np.uint16)]
    return Image.fromarray(pixels)


def _greys(values: NDArray[np.floating], source: str, target: str) -> NDArray[np.float32]:
    """A curve as a table. Grey is the same in all primaries, so only the curve acts on it."""
    return np.array([Color(source, [value] * 3).convert(target)[0] for value in values.tolist()], np.float32)


def _tone_mapped(light: NDArray[np.float32]) -> NDArray[np.float32]:
    """Bring highlights under white, keeping their hue and their order."""
    peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    eased = _KNEE + (1 - _KNEE) * excess / (1 + excess)
    mapped: NDArray[np.float32] = light * (eased / peak)
    return mapped


def _png_codes(data: bytes) -> Codes | None:
    """Pillow skips the `cICP` chunk, which comes before the pixels."""
    start = 8
    while True:
        length, name = struct.unpack_from(">I4s", data, start)
        if name == b"IDAT":
            return None
        if name == b"cICP":
            return Codes(*struct.unpack_from("BBx?", data, start + 8))
        start += length + 12
