"""Masks as people's tools save them, through a running service."""

import numpy as np
import pytest
from PIL import Image

from inkmill.pipeline.pictures.masks import Inpainting, Mask, read_mask
from tests.api.test_pictures import EDIT, inline
from tests.pipeline.pictures.forms import decoded, saved

PICTURE = np.random.default_rng(0).integers(0, 256, (64, 64, 4), np.uint8) | np.uint8([0, 0, 0, 255])
BOX = np.zeros((64, 64), bool)
BOX[16:48, 8:24] = True
BLACK, WHITE, RED, CLEAR = (0, 0, 0, 255), (255, 255, 255, 255), (230, 20, 20, 255), (0, 0, 0, 0)


def mask(ink, ground, clear=None, box=BOX):
    pixels = np.where(box[..., None], ink, ground).astype(np.uint8)
    if clear:
        pixels[clear] = 0
    return pixels


# Each marks BOX, in the reading that stands beside it.
PLAIN = {
    "white on black": (mask(WHITE, BLACK), "white"),
    "a few stray clear pixels": (mask(WHITE, BLACK, np.s_[60, 50:53]), "white"),
    "a clear seam along an edge": (mask(WHITE, BLACK, np.s_[:, 63]), "white"),
    "red strokes on a clear layer": (mask(RED, CLEAR), "painted"),
    "translucent strokes": (mask((255, 255, 255, 100), CLEAR), "painted"),
    "a hole in black": (mask(CLEAR, BLACK), "clear"),
    "the picture with a part erased": (mask(CLEAR, PICTURE), "clear"),
}
# `auto` takes the clear pixels of these, though the reading beside each would mark BOX.
DOUBTFUL = {
    "white strokes on a clear layer": (mask(WHITE, CLEAR), "painted"),
    "black strokes on a clear layer": (mask(BLACK, CLEAR), "painted"),
    "white on black, with a hole": (mask(WHITE, BLACK, np.s_[:20, 40:]), "white"),
}


def edit(service, marks, picture=PICTURE, **fields):
    files = {"images": [inline(saved(picture))], "mask": inline(saved(marks))}
    return service.finish(service.submit(**EDIT | files | {"seed": 1} | fields))


@pytest.fixture(scope="module")
def right(service):
    result = service.download(edit(service, mask(WHITE, BLACK)))
    changed = (decoded(result) != PICTURE).any(axis=-1)
    assert (changed[BOX].mean() > 0.95, changed[~BOX].any()) == (True, False)
    return result


@pytest.mark.parametrize("name", PLAIN)
def test_a_mask_with_one_sensible_reading_is_read_so_and_the_job_says_how(service, right, name):
    marks, reading = PLAIN[name]
    job = edit(service, marks)
    assert (job["mask"], job["warnings"]) == ({"mode": reading, "share": 0.125}, [])
    assert service.download(job) == right


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_mask_with_two_readings_gets_a_warning_and_mask_mode_settles_it(service, right, name):
    marks, meant = DOUBTFUL[name]
    job = edit(service, marks)
    assert (job["mask"]["mode"], f'set mask_mode to "{meant}"' in job["warnings"][0]) == ("clear", True)
    job = edit(service, marks, mask_mode=meant)
    assert (service.download(job), job["warnings"]) == (right, [])


LINE = np.zeros((1500, 1500), bool)
LINE[700, 200:1300] = True
SPECK = np.s_[60, 50]
GREY = PICTURE[..., [0, 0, 0, 3]]
REDS = PICTURE // np.uint8([4, 4, 4, 1]) | np.uint8([192, 0, 0, 0])


@pytest.mark.parametrize(
    ("marks", "picture", "reading", "warned"),
    [
        pytest.param(mask(REDS, CLEAR), REDS, "clear", False, id="a vivid subject that was cut out"),
        pytest.param(mask(GREY, GREY, np.s_[:, 9]), GREY, "clear", False, id="a scratch in a grey photo"),
        pytest.param(mask(WHITE, CLEAR), mask(WHITE, PICTURE), "clear", True, id="white strokes over white"),
        pytest.param(mask(RED, CLEAR), mask(RED, RED), "clear", True, id="red strokes over red"),
        pytest.param(mask(RED, CLEAR, box=LINE), PICTURE, "painted", False, id="a thin stroke"),
        pytest.param(mask(WHITE, BLACK, SPECK), mask(BLACK, BLACK), "white", False, id="a speck, at night"),
        pytest.param(mask(BLACK, WHITE, SPECK), mask(RED, WHITE), "white", False, id="a speck, on white"),
        pytest.param(mask(WHITE, BLACK, SPECK, LINE), PICTURE, "white", False, id="a speck and a thin line"),
        pytest.param(
            mask((200, 200, 200, 255), (40, 40, 40, 255), SPECK),
            PICTURE,
            "white",
            False,
            id="a speck in greys",
        ),
    ],
)
def test_a_mask_that_resembles_another_kind_is_never_misread_in_silence(marks, picture, reading, warned):
    warnings = []
    read = read_mask(Image.fromarray(marks), Image.fromarray(picture), "auto", warnings)
    assert (read.reading, any("mask_mode" in warning for warning in warnings)) == (reading, warned)


def test_only_a_reading_that_older_workers_lack_is_written_into_the_input(service):
    assert edit(service, mask(RED, CLEAR))["input"]["mask_mode"] == "painted"
    assert edit(service, mask(CLEAR, BLACK))["input"].get("mask_mode", "auto") == "auto"


def test_a_thin_line_on_a_large_photo_reaches_the_model_and_is_replaced_whole(service):
    line = np.zeros((1500, 1500), bool)
    line[700:702, 200:1300] = True
    marks = mask(WHITE, BLACK, box=line)
    photo = np.full((1500, 1500, 4), 255, np.uint8)
    inpainting = Inpainting(Image.fromarray(photo), Mask(Image.fromarray(marks[..., 0]), "white"))
    assert np.asarray(inpainting.hint((64, 64)))[29, 9:55, 0].min() == 255
    assert (np.asarray(inpainting.paste(Image.new("RGBA", (64, 64), RED)))[line] == RED).all()
    job = edit(service, marks, photo)
    assert job["mask"]["share"] == pytest.approx(line.mean(), rel=0.01)
    assert (decoded(service.download(job))[~line] == 255).all()


def test_a_picture_is_extended_with_a_mask_as_the_manual_shows(service):
    canvas = Image.new("RGB", (128, 64), "white")
    canvas.paste(Image.fromarray(PICTURE), (32, 0))
    marks = Image.new("L", canvas.size, "white")
    marks.paste("black", (32, 0, 96, 64))
    job = edit(service, np.asarray(marks), np.asarray(canvas))
    result = decoded(service.download(job))
    assert (result.shape[:2], job["mask"]["share"]) == ((64, 128), 0.5)
    assert (result[:, 32:96] == PICTURE).all()
