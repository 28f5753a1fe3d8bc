import hashlib
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from inkmill.pipeline.pictures.write import resized, write_picture, write_preview
from tests.pipeline.pictures.forms import ALPHA, GREY, SCENE, decoded, rgba


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (200, 333)])
def test_a_png_is_rgba_with_exactly_the_pixels(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8).transpose(1, 2, 0)
    file = write_picture(pixels, "png", model="m", seed=1)
    Image.open(io.BytesIO(file.data)).verify()
    assert (file.data[25], file.height, file.width) == (6, *shape)
    np.testing.assert_array_equal(decoded(file.data), pixels)


def test_a_png_has_the_same_bytes_on_every_machine():
    data = write_picture(rgba(SCENE, GREY), "png", model="m", seed=1).data
    assert hashlib.sha256(data).hexdigest()[:16] == "cbfa9a5da5cb1e2f"


def test_a_jpeg_is_white_where_the_picture_is_clear():
    purple_underneath = rgba(np.where(ALPHA[..., None], SCENE, (128, 0, 128)), ALPHA)
    shown = decoded(write_picture(purple_underneath, "jpeg", model="m", seed=1).data)
    assert np.abs(shown.astype(int) - rgba(SCENE)).max() <= 2


def test_a_webp_keeps_its_alpha():
    shown = decoded(write_picture(rgba(SCENE, GREY), "webp", model="m", seed=1).data)
    np.testing.assert_array_equal(shown[..., 3], GREY)


@pytest.mark.parametrize("output_format", ["png", "webp", "jpeg"])
def test_a_file_says_that_a_model_made_it_and_is_reproducible(output_format):
    file, again = (write_picture(rgba(SCENE), output_format, model="Ü/<a> & {b}", seed=2**62) for _ in "12")
    image = Image.open(io.BytesIO(file.data))
    marks = {
        node.tag.partition("}")[2]: node.text for node in ElementTree.fromstring(image.info["xmp"]).iter()
    }
    assert marks["DigitalSourceType"].endswith("/trainedAlgorithmicMedia")
    assert (marks["AISystemUsed"], marks["Seed"]) == ("Ü/<a> & {b}", str(2**62))
    assert file.content_type == image.get_format_mimetype()
    assert file == again


def test_a_preview_is_small_whatever_it_is_given():
    preview = write_preview(rgba(SCENE).repeat(8, 0).repeat(8, 1), 5)
    assert (preview.height, preview.width) == decoded(preview.data).shape[:2] == (171, 256)
    assert len(preview.data) < 10_000


def test_a_picture_that_is_compressed_in_pieces_reads_back_whole():
    large = np.random.default_rng(0).integers(0, 4, (700, 600, 4), dtype=np.uint8)
    image = Image.open(io.BytesIO(write_picture(large, "png", model="", seed=0).data))
    assert np.array_equal(np.asarray(image), large)


@pytest.mark.parametrize("size", [(333, 700), (90, 150)])
def test_a_picture_that_is_scaled_in_strips_has_no_seams(size):
    pixels = rgba(np.random.default_rng(0).integers(64, 192, (300, 200, 3), np.uint8))
    whole = Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS)
    np.testing.assert_allclose(resized(pixels, size), whole, atol=2)
