"""`--prompt`, over a shop's own sheet and over a folder of photos."""

import json

import numpy as np
import pytest
from PIL import Image

from inkmill.pipeline.pictures.read import reread_picture
from tests.cli.calls import inkmill


@pytest.fixture
def check(service, tmp_path):
    def check(text, prompt):
        (tmp_path / "a.csv").write_text(text)
        return inkmill(service, "batch", tmp_path / "a.csv", "--check", "--prompt", prompt)

    return check


def test_cells_fill_the_prompt_as_text_and_are_no_fields(check):
    sheet = "Spring range\nModel;Background;seed\n007;{Model} \\1 marble;5\n"
    (row,) = json.loads(check(sheet, "{{{model}}} on {Background}").out)
    assert row["input"] == {"prompt": "{007} on {Model} \\1 marble", "seed": 5}


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("{Colour}", "has {Colour}, but the headings are 'Back', 'SKU'"),
        ("{Back}", "line 3: --prompt has {Back}"),
    ],
)
def test_a_missing_heading_or_cell_is_named_before_anything_runs(check, prompt, words):
    outcome = check("SKU,Back\nA1,oak\nA2,\n", prompt)
    assert (outcome.code, words in outcome.err) == (2, True), outcome.err


def test_a_folder_of_mixed_photos_goes_to_four_by_five_with_their_names_and_pixels(service, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    (photos / "notes.txt").write_text("not a photo")
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {
        "mug, blue.JPG": ((120, 67), {"exif": turned}, "mug, blue.png"),
        "v1.2.webp": ((90, 90), {}, "v1.2.png"),
        "converted.jpg.webp": ((64, 64), {}, "converted.jpg.png"),
        "hat.png": ((80, 100), {}, "hat_png.png"),
        "hat.heic": ((150, 64), {}, "hat_heic.png"),
    }
    random = np.random.default_rng(0)
    for name, (size, options, _) in files.items():
        Image.fromarray(random.integers(0, 256, (*size[::-1], 3), np.uint8)).save(photos / name, **options)
    flags = ("--prompt", "a table", "--extend", "4:5", "--steps", 2)
    outcome = inkmill(service, "batch", photos, "-o", tmp_path / "out", *flags)
    assert (outcome.code, "notes.txt" in outcome.err) == (0, True), outcome.err
    for name, (_, _, result) in files.items():
        upright = reread_picture((photos / name).read_bytes(), name)
        with Image.open(tmp_path / "out" / result) as made:
            assert made.width / made.height == pytest.approx(4 / 5, abs=0.005)
            assert made.width == upright.width or made.height == upright.height
            left, top = (made.width - upright.width) // 2, (made.height - upright.height) // 2
            kept = made.crop((left, top, left + upright.width, top + upright.height))
            assert kept.tobytes() == upright.tobytes()


def test_a_fault_in_a_folder_names_the_picture(service, tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"%PDF-1.7")
    outcome = inkmill(service, "batch", tmp_path, "--check", "--prompt", "a table")
    assert "picture 'broken.jpg': input.images[0] is a PDF" in outcome.err
