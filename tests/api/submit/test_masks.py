"""Masks as people's tools save them, through a running service."""

import re

import numpy as np
import pytest
from PIL import Image

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.pictures.masks import Inpainting, Mask, read_mask
from tests.api.submit.test_pictures import EDIT, inline
from tests.pipeline.pictures.forms import decoded, saved

PICTURE = np.random.default_rng(0).integers(0, 256, (64, 64, 4), np.uint8) | np.uint8([0, 0, 0, 255])
BOX = np.zeros((64, 64), bool)
BOX[16:48, 8:24] = True
BLACK, WHITE, RED, CLEAR = (0, 0, 0, 255), (255, 255, 255, 255), (230, 20, 20, 255), (0, 0, 0, 0)
HALF_ERASED = PICTURE & np.uint8([255, 255, 255, 140])


def mask(ink, ground, clear=None, box=BOX):
    pixels = np.where(box[..., None], ink, ground).astype(np.uint8)
    if clear:
        pixels[clear] = 0
    return pixels


# Each marks BOX, in the reading that stands beside it.
PLAIN = {
    "white on black": (mask(WHITE, BLACK), "white"),
    "red on black": (mask(RED, BLACK), "white"),
    "blue on black": (mask((0, 0, 255, 255), BLACK), "white"),
    "a few stray clear pixels": (mask(WHITE, BLACK, np.s_[60, 50:53]), "white"),
    "a clear seam along an edge": (mask(WHITE, BLACK, np.s_[:, 63]), "white"),
    "red strokes on a clear layer": (mask(RED, CLEAR), "painted"),
    "translucent strokes": (mask((255, 255, 255, 100), CLEAR), "painted"),
    "a hole in black": (mask(CLEAR, BLACK), "clear"),
    "the picture with a part erased": (mask(CLEAR, PICTURE), "clear"),
    "the picture with a part half erased": (mask(HALF_ERASED, PICTURE), "clear"),
    "white on black, all of it translucent": (mask((255, 255, 255, 140), (0, 0, 0, 140)), "white"),
}
# The clear pixels of these might be meant too, though the reading beside each would mark BOX.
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
def test_a_mask_with_two_readings_is_refused_and_mask_mode_settles_it(service, right, name):
    marks, meant = DOUBTFUL[name]
    refused = service.post(**EDIT | {"images": [inline(saved(PICTURE))], "mask": inline(saved(marks))})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "input.mask")
    assert re.search(f'mask_mode to "clear".* or to "{meant}"', refused.json()["error"]["message"])
    job = edit(service, marks, mask_mode=meant)
    assert (service.download(job), job["warnings"]) == (right, [])


@pytest.mark.parametrize(
    ("marks", "reading"), [(mask(BLACK, CLEAR), "clear"), (mask(WHITE, BLACK), "white")], ids=["two", "one"]
)
def test_on_openais_route_the_transparent_pixels_are_the_first_of_two_readings(service, marks, reading):
    files = {"image": saved(PICTURE), "mask": saved(marks)}
    answer = service.http.post("/v1/images/edits", data=EDIT, files=files).json()
    assert (answer["data"][0]["mask"]["mode"], answer["warnings"]) == (reading, [])


LINE = np.zeros((1500, 1500), bool)
LINE[700, 200:1300] = True
BROAD = np.zeros((64, 64), bool)
BROAD[24:] = True
SPECK = np.s_[60, 50]
GREY = PICTURE[..., [0, 0, 0, 3]]
REDS = PICTURE // np.uint8([4, 4, 4, 1]) | np.uint8([192, 0, 0, 0])


@pytest.mark.parametrize(
    ("marks", "picture", "reading", "is_doubtful"),
    [
        pytest.param(mask(REDS, CLEAR), REDS, "clear", False, id="a vivid subject that was cut out"),
        pytest.param(mask(GREY, GREY, np.s_[:, 9]), GREY, "clear", False, id="a scratch in a grey photo"),
        pytest.param(mask(WHITE, CLEAR), mask(WHITE, PICTURE), "clear", True, id="white strokes over white"),
        pytest.param(mask(RED, CLEAR), mask(RED, RED), "clear", True, id="red strokes over red"),
        pytest.param(mask(BLACK, CLEAR, box=BROAD), PICTURE, "clear", True, id="broad black strokes"),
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
def test_a_mask_that_resembles_another_kind_is_never_misread_in_silence(marks, picture, reading, is_doubtful):
    images = Image.fromarray(marks), Image.fromarray(picture)
    assert read_mask(*images, "prefer_clear", []).reading == reading
    if is_doubtful:
        with pytest.raises(InputError, match="two ways"):
            read_mask(*images, "auto", [])
    else:
        assert read_mask(*images, "auto", []).reading == reading


@pytest.mark.parametrize("marks", [PICTURE, mask(WHITE, PICTURE)], ids=["as it is", "painted on"])
def test_the_opaque_photo_is_no_mask(marks):
    with pytest.raises(InputError, match=r"copy of the first reference.*mask_mode"):
        read_mask(Image.fromarray(marks), Image.fromarray(PICTURE), "auto", [])


@pytest.mark.parametrize("new", [(20, 40, 230, 255), (240, 240, 240, 255), CLEAR])
def test_a_new_background_leaves_no_ring_of_the_old_one(new):
    background = np.ones((1500, 1500), bool)
    background[500:1000, 500:1000] = False
    photo = mask(WHITE, RED, box=background)
    marked = Image.fromarray(background).convert("L")
    pasted = Inpainting(Image.fromarray(photo), Mask(marked, "white")).paste(Image.new("RGBA", (64, 64), new))
    assert np.array_equal(pasted, mask(new, RED, box=background))


def test_a_slight_drift_of_colour_fades_towards_the_edge_of_the_mask():
    marked = Image.new("L", (1500, 1500))
    marked.paste(255, (750, 0, 1500, 1500))
    inpainting = Inpainting(Image.new("RGBA", marked.size, (100, 100, 100)), Mask(marked, "white"))
    row = np.asarray(inpainting.paste(Image.new("RGBA", (64, 64), (105, 105, 105))))[700, :, 0]
    assert (row[749], np.diff(row).max(), row[800]) == (100, 1, 105)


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


@pytest.mark.parametrize("ink", [RED, (0, 0, 255, 255), (255, 255, 0, 255)])
@pytest.mark.parametrize("mode", ["auto", "prefer_clear"])
def test_a_coloured_mark_on_white_has_two_readings(ink, mode):
    images = Image.fromarray(mask(ink, WHITE)), Image.fromarray(PICTURE)
    with pytest.raises(InputError, match=r'mask_mode to "white".* or to "painted"'):
        read_mask(*images, mode, [])
    assert np.array_equal(np.asarray(read_mask(*images, "painted", []).marked) > 0, BOX)


def test_a_dim_mark_is_refused_as_too_dark():
    marks = Image.fromarray(mask((110, 110, 110, 255), BLACK))
    with pytest.raises(InputError, match="too dark: its brightest pixel is 110"):
        read_mask(marks, Image.fromarray(PICTURE), "auto", [])
