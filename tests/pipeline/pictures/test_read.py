import random
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest

from inkmill.pipeline.errors import InputError, InputTooLarge
from inkmill.pipeline.pictures.read import read_picture
from inkmill.pipeline.pictures.write import write_picture
from tests.pipeline.pictures.forms import ANIMATIONS, NAMES, SCENE, form, png_by_hand, rgba, saved

NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def bmp(bits, compression, pixels, says_length=True):
    header = struct.pack("<IiiHHII16x", 40, 2, 2, 1, bits, compression, len(pixels))
    return struct.pack("<2sI4xI", b"BM", (54 + len(pixels)) * says_length, 54) + header + pixels


def tiff(bits, samples, compression=1, sample_format=1, planes=1, start=b"II*\0"):
    """A black picture of 2x2 pixels, in one strip. `start` gives the byte order, and `+` in it a BigTIFF."""
    pixels = bytes(4 * samples * bits // 8)
    if compression == 8:
        pixels = zlib.compress(pixels)
    tags = {256: 2, 257: 2, 258: bits, 259: compression, 262: 2 if samples > 2 else 1, 273: 300, 277: samples}
    tags |= {278: 2, 279: len(pixels), 284: planes, 339: sample_format}
    order = "<" if start.startswith(b"II") else ">"
    if b"+" in start:
        header = struct.pack(order + "HHQQ", 8, 0, 16, len(tags))
        entry = order + "HHQH6x"
    else:
        header = struct.pack(order + "IH", 8, len(tags))
        entry = order + "HHIH2x"
    entries = b"".join(struct.pack(entry, tag, 3, 1, value) for tag, value in tags.items())
    return (start + header + entries).ljust(300, b"\0") + pixels


UNREAD_FORMS = {
    "BMP of 64 bits": (bmp(64, 0, bytes(32)), "a rare form"),
    "BMP around a PNG": (bmp(0, 5, saved(NOISE[:2, :2])), "a rare form"),
    "TIFF of floating-point colour": (tiff(32, 3, sample_format=3), "a rare form"),
    "TIFF around JPEG 2000": (tiff(8, 3, compression=34712), "a rare form"),
    "BMP that gives no length": (bmp(64, 0, bytes(32), says_length=False), "a rare form"),
    "big-endian BigTIFF": (tiff(8, 3, start=b"MM\0+"), "a rare form"),
    "TIFF of 16-bit planes": (tiff(16, 3, planes=2), "a plane for each channel"),
    "TIFF of compressed big-endian floats": (tiff(32, 1, 8, sample_format=3, start=b"MM\0*"), "big-endian"),
}


def read(data, max_bytes=10**7, max_pixels=10**6):
    return read_picture(data, "images[2]", max_bytes=max_bytes, max_pixels=max_pixels)


@pytest.mark.parametrize("name", NAMES)
def test_a_picture_is_read_as_a_viewer_shows_it(name):
    data, shown = form(name)
    picture = read(data)
    np.testing.assert_array_equal(np.asarray(picture.image), shown)
    assert ["first frame" in warning for warning in picture.warnings] == [True] * (name in ANIMATIONS)


def test_an_unusable_profile_gives_the_stored_colours_and_a_warning():
    picture = read(saved(SCENE, icc_profile=b"not a profile"))
    np.testing.assert_array_equal(np.asarray(picture.image), rgba(SCENE))
    assert "images[2] has a colour profile that cannot be used" in picture.warnings[0]


def coded(kind, colour, primaries, transfer, full_range=1):
    """A flat picture whose colour space is named only by its codes."""
    pixels = np.full((16, 16, 3), colour, np.uint8)
    if kind == "PNG":
        chunk = b"cICP" + bytes([primaries, transfer, 0, full_range])
        return png_by_hand(pixels.astype(np.uint16) * 257, 2, chunk)
    data = saved(pixels, kind, quality=100, subsampling="4:4:4")
    start = data.index(b"colrnclx") + 8
    return data[:start] + struct.pack(">HH", primaries, transfer) + data[start + 4 :]


@pytest.mark.parametrize("kind", ["PNG", "HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("stored", "primaries", "transfer", "shown"),
    [
        pytest.param((230, 40, 30), 1, 13, (230, 40, 30), id="sRGB"),
        pytest.param((211, 61, 46), 12, 13, (230, 40, 30), id="Display P3"),
        pytest.param((188, 77, 46), 9, 14, (230, 40, 30), id="BT.2020"),
        pytest.param((130, 85, 64), 9, 16, (230, 40, 30), id="PQ"),
        pytest.param((97, 97, 97), 9, 18, (118, 118, 118), id="HLG's middle grey"),
        pytest.param((46, 46, 46), 1, 8, (118, 118, 118), id="linear"),
    ],
)
def test_a_colour_space_that_is_named_by_a_code_is_converted(kind, stored, primaries, transfer, shown):
    picture = read(coded(kind, stored, primaries, transfer))
    levels = 3 if kind == "PNG" else 7  # The others round to YUV, and one level of PQ is five of sRGB.
    np.testing.assert_allclose(picture.image.getpixel((8, 8)), (*shown, 255), atol=levels)
    assert picture.warnings == []


def test_hdr_highlights_stay_apart_and_a_narrow_range_is_widened():
    white, brighter, brightest = (
        read(coded("PNG", level, 9, 16)).image.getpixel((0, 0))[0] for level in (148, 165, 255)
    )
    assert 240 < white < brighter < brightest == 255
    assert read(coded("PNG", (16, 235, 16), 1, 13, 0)).image.getpixel((0, 0)) == (0, 255, 0, 255)


def test_a_code_that_is_not_known_is_refused():
    with pytest.raises(InputError, match=r"primaries 10, transfer 17.*Save it in sRGB"):
        read(coded("PNG", 9, 10, 17))


def grey_tiff(values, dtype):
    samples = np.array(values, dtype)
    sample_format = "uif".index(samples.dtype.kind) + 1
    return tiff(8 * samples.itemsize, 1, sample_format=sample_format)[:300] + samples.tobytes()


@pytest.mark.parametrize(("dtype", "step"), [("<u4", 0x01010101), ("<u2", 257), ("<i4", 257)])
def test_deep_grey_is_read_over_its_whole_range(dtype, step):
    levels = [0, 64, 200, 255]
    picture = read(grey_tiff([level * step for level in levels], dtype))
    assert list(picture.image.getchannel("G").tobytes()) == levels


@pytest.mark.parametrize(
    ("values", "dtype", "cause"),
    [
        ([-32768, 0, 9000, 32767], "<i2", "signed samples"),
        ([-128, 0, 9, 127], "i1", "signed samples"),
        ([0, 64, 200, 65535], "<u4", "from 0 to 65535"),
        ([0, 64, 200, 255], "<i4", "from 0 to 255"),
        ([0, 64, 200, 255], "<f4", "from 0 to 255"),
    ],
)
def test_grey_whose_black_and_white_are_unknown_is_refused(values, dtype, cause):
    with pytest.raises(InputError, match=f"{cause}.*Save it as a PNG"):
        read(grey_tiff(values, dtype))


@pytest.mark.parametrize("name", ["PNG", "JPEG", "WebP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"])
def test_half_a_file_is_called_truncated(name):
    data = saved(NOISE, name.upper().replace("HEIC", "HEIF"))
    with pytest.raises(InputError, match=rf"images\[2\] is a truncated or damaged {name} file") as refusal:
        read(data[: len(data) // 2])
    assert refusal.value.param == "images[2]"


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"", "an empty file"),
        (saved(SCENE, "PDF"), "a PDF"),
        (saved(SCENE, "EPS"), "a PostScript file"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html><svg/>", "a web page"),
        (b'<?xml version="1.0"?>\n<svg/>', "an SVG drawing"),
        (b'{"error": "not found"}', "JSON"),
        (b"\0\0\0\x18ftypmp42", "a video"),
        (b"Not Found", "text"),
        (b"\1\2\3", "an unknown kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named_for_what_it_is(data, kind):
    with pytest.raises(InputError, match=rf"images\[2\] is {kind}"):
        read(data)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}], ids=str)
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(options):
    data = saved(NOISE[:40, :40], "JPEG", **options)
    whole = np.asarray(read(data).image)
    for cut in (1, 2):
        np.testing.assert_array_equal(np.asarray(read(data[:-cut]).image), whole)
    for length in range(len(data) // 3, len(data) - 2):
        with suppress(InputError):
            np.testing.assert_array_equal(np.asarray(read(data[:length]).image), whole, err_msg=str(length))


@pytest.mark.parametrize("name", UNREAD_FORMS)
def test_a_sound_file_in_a_rare_form_is_refused_with_that_cause(name):
    data, words = UNREAD_FORMS[name]
    with pytest.raises(InputError, match=f"{words}.*Save it as a PNG"):
        read(data)


@pytest.mark.parametrize("output_format", ["png", "webp", "jpeg"])
def test_a_file_of_ours_gives_its_seed(output_format):
    assert read(write_picture(rgba(SCENE), output_format, model="m", seed=77).data).seed == 77
    assert read(saved(SCENE)).seed is None


def test_limits_are_checked_before_any_pixel_is_decoded():
    header_only = saved(np.zeros((2000, 1000), np.uint8))[:60]
    with pytest.raises(InputTooLarge, match=r"1000x2000, or 2\.0 megapixels.* at most 1 megapixels"):
        read(header_only)
    with pytest.raises(InputTooLarge, match=r"60 bytes.* at most 59"):
        read(header_only, max_bytes=59)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused_and_nothing_else():
    chance, outcomes = random.Random(0), set()
    for name in NAMES * 6:
        data = bytearray(form(name)[0])
        for _ in range(3):
            data[chance.randrange(min(len(data), 400))] = chance.randrange(256)
        try:
            outcomes.add(read(bytes(data)).image.mode)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"RGBA", "refused"}
