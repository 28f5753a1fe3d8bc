"""Masks, backgrounds and aspect ratios."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from harness.full_size import picture
from harness.small_checkpoint import pixels
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.pictures.sizes import parse_ratio, size_for_ratio


def png(image):
    file = io.BytesIO()
    image.save(file, "png")
    return file.getvalue()


def mask(size, box, mode="L", ground="black", ink="white"):
    image = Image.new(mode, size, ground)
    ImageDraw.Draw(image).rectangle(box, ink)
    return png(image)


def test_a_masked_recolouring_changes_the_marked_shape_and_nothing_outside_the_mask(sandbox):
    drawn = sandbox.draw(prompt="a red circle and a green square on a white background")
    original = png(Image.open(io.BytesIO(drawn)).resize((301, 301), Image.Resampling.BICUBIC))
    before = pixels(original)
    after = pixels(
        sandbox.draw([original], prompt="make it blue", seed=1, mask=mask((301, 301), (0, 0, 149, 300)))
    )
    assert np.array_equal(after[:, 150:], before[:, 150:])
    was_red = (before[..., 0] > 180) & (before[..., 1] < 90)
    red, _, blue, _ = after[was_red].mean(axis=0)
    assert was_red.sum() > 2000
    assert blue > red + 80


def test_white_and_alpha_zero_mark_the_same_edit_and_the_output_has_the_inputs_size(bench):
    size, box, original = (4200, 333), (2000, 100, 2400, 200), picture(0, 4200, 333, alpha=True)
    white, clear = mask(size, box), mask(size, box, "RGBA", (9, 200, 9, 255), (0, 0, 0, 0))
    first, second = (bench.draw([original], mask=marks, num_inference_steps=1) for marks in (white, clear))
    assert first == second
    changed = (pixels(first) != pixels(original)).any(axis=-1)
    assert not (changed & (pixels(white) == 0)).any()
    assert changed[100:201, 2000:2401].mean() > 0.95


def test_a_mask_is_no_reference_and_the_first_reference_sets_the_grid(bench):
    files = [picture(0, 120, 40), *(picture(seed, 40, 80) for seed in range(9))]
    task = bench.start(files, mask=mask((60, 20), (0, 0, 9, 9)), num_inference_steps=1)
    assert task.recipe.size == task.recipe.references[0].size == task.recipe.references[-1].size
    assert set(task.recipe.references[-1].pixels.unique().tolist()) == {0, 255}
    assert pixels(bench.finish(task)[0]).shape == (40, 120, 4)


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        (mask((80, 60), (0, 0, 0, 0), ink="black"), "marks nothing"),
        (mask((60, 80), (0, 0, 9, 9)), "60x80, and the first reference 80x60.* same shape"),
        (b"%PDF-1.7", "PDF"),
    ],
    ids=["empty", "another shape", "no picture"],
)
def test_a_mask_that_cannot_be_used_is_refused(bench, marks, message):
    with pytest.raises(InputError, match=message) as raised:
        bench.task([picture(0, 80, 60)], mask=marks)
    assert raised.value.param == "input.mask"


def test_a_transparent_background_is_asked_for_in_the_models_own_words(sandbox):
    clear = pixels(sandbox.draw(prompt="a large red circle", background="transparent"))
    assert clear[:8, :, 3].mean() < 8
    assert clear[60:68, 60:68, 3].mean() > 240


def test_the_request_for_transparency_is_added_once(sandbox):
    word = sandbox.model.architecture.full_prompt
    request = Request(prompt="", background="transparent")
    worded = word(request, "a kite")
    assert worded == (
        "This is an RGBA image with transparency. a kite. "
        "The image has alpha channel and the background is transparent."
    )
    assert word(request, worded) == worded


def test_an_opaque_background_is_composited_on_white(sandbox):
    flat = pixels(sandbox.draw(prompt="a red circle on a transparent background", background="opaque"))
    assert flat[..., 3].min() == 255
    assert flat[:8].mean() > 250


@pytest.mark.parametrize(
    ("ratio", "resolution", "size"),
    [
        ("16:9", 2048, (2752, 1536)),
        ("9:16", 2048, (1536, 2752)),
        ("8:6", 2048, (2400, 1792)),
        ("1.5 : 1", 2048, (2528, 1696)),
        ("16:9", 1024, (1376, 768)),
        ("2x1", 2048, (2912, 1440)),
    ],
)
def test_an_aspect_ratio_has_the_area_of_the_resolution_or_a_native_size(ratio, resolution, size):
    assert size_for_ratio(parse_ratio(ratio), resolution) == size
