"""The declaration: what a request may say, and what it is told."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.full_size import picture
from harness.random_checkpoint import Shape, write_configuration
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Attachment, Limits
from inkmill.pipeline.pictures.sizes import Size, fit


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(str(write_configuration(tmp_path_factory.mktemp("full"), Shape())), None, Limits())


def plan(model, files=(), **request):
    request = {"prompt": "kite", "images": ["file"] * len(files)} | request
    return model.plan(model.parse(request), [Attachment(data, "label") for data in files])


def size_of(planned):
    return planned.input["width"], planned.input["height"]


def test_every_default_is_filled_in_and_a_seed_is_drawn(model):
    first, second = plan(model), plan(model, seed=None, width=None)
    wanted = {
        "width": 1024,
        "height": 1024,
        "resolution": 1024,
        "num_inference_steps": 40,
        "n": 1,
        "true_cfg_scale": 1.0,
    }
    assert wanted.items() <= first.input.items()
    assert first.input["seed"] != second.input["seed"]
    assert first.warnings == second.warnings == []
    assert 3.5 < first.cost < 5


@pytest.mark.parametrize(
    "size", ["1024x768", "1024X768", " 1024 x 768 ", "1024\N{MULTIPLICATION SIGN}768", "1024*768"]
)
def test_a_size_is_read_however_it_is_typed(model, size):
    assert size_of(plan(model, size=size)) == (1024, 768)


def test_without_exact_size_a_size_is_floored_before_it_is_judged(model):
    assert size_of(plan(model, width=1000, height=1328, exact_size=False)) == (992, 1312)
    assert size_of(plan(model, width=4127, height=63, exact_size=False)) == (4096, 32)
    assert size_of(plan(model, size="2752x1536", exact_size=False)) == (2752, 1536)


def test_an_edit_takes_the_last_references_shape(model):
    files = [picture(0, 100, 100), picture(1, 514, 556)]
    assert size_of(plan(model, files)) == (514, 556)
    assert size_of(plan(model, files, exact_size=False)) == (992, 1056)
    assert size_of(plan(model, files, width=512)) == (512, 554)


@pytest.mark.parametrize(
    ("request_", "warning"),
    [
        ({"width": 1000, "exact_size": False}, "width 1000 was floored to 992"),
        ({"resolution": 1000, "exact_size": False}, "resolution 1000 gives 992x992"),
        ({"max_tokens": 9}, "max_tokens has no effect"),
        ({"output": "text", "width": 64}, 'width has no effect when output is "text"'),
        ({"shift": 3, "terminal_shift": True}, "terminal_shift has no effect"),
        ({"negative_prompt": "x"}, "negative_prompt has no effect"),
        ({"resolution": 512, "size": "64x64"}, "resolution has no effect"),
        ({"draw_size": "512x512"}, "draw_size has no effect"),
    ],
)
def test_nothing_is_changed_or_ignored_in_silence(model, request_, warning):
    (given,) = plan(model, **request_).warnings
    assert warning in given


def test_a_distilled_checkpoint_keeps_its_own_schedule_and_says_so(turbo):
    model = open_model(str(turbo), None, Limits())
    assert (plan(model).steps, plan(model).warnings) == (8, [])
    asked = plan(model, num_inference_steps=30)
    assert asked.steps == asked.input["num_inference_steps"] == 8
    assert "own schedule of 8 steps" in asked.warnings[0]


@pytest.mark.parametrize(
    ("request_", "param", "message"),
    [
        ({"steps": 3}, "steps", "Did you mean num_inference_steps"),
        ({"hieght": 3}, "hieght", "Did you mean height"),
        ({"prompt": None}, "prompt", "is required"),
        ({"prompt": "x" * 16_001}, "prompt", "16,001 characters.* at most 16000"),
        ({"prompt": "\ud800"}, "prompt", "valid string"),
        ({"prompt": "\N{KITE}" * 3000}, "prompt", "under the model's 8,192 positions"),
        ({"negative_prompt": "\N{KITE}" * 3000, "true_cfg_scale": 2}, "negative_prompt", "8,192 positions"),
        ({"images": ["x"] * 5}, "images", "list of 5.* at most 4"),
        ({"n": True}, "n", "is true"),
        ({"n": 11}, "n", "is 11.* 10"),
        ({"seed": -2}, "seed", "is -2"),
        ({"seed": 1.5}, "seed", "is 1.5"),
        ({"true_cfg_scale": float("nan")}, "true_cfg_scale", "finite"),
        ({"width": 31}, "width", "is 31.* 32"),
        ({"height": 4128}, "height", "1024x4128.* 32 to 4096"),
        ({"size": "4096x4096"}, "size", "4.5 megapixels"),
        ({"size": "large"}, "size", '"1024x768"'),
        ({"size": "64x64", "width": 96}, "size", "input.width is 96"),
        ({"resolution": 255}, "resolution", "is 255.* 256"),
        ({"aspect_ratio": "16:0"}, "aspect_ratio", '"16:9"'),
        ({"aspect_ratio": "16:9", "width": 64}, "aspect_ratio", "one or the other"),
        ({"aspect_ratio": "99:1"}, "aspect_ratio", "makes the output 9504x96"),
        ({"background": "transparent", "output_format": "jpeg"}, "background", "JPEG has no alpha"),
        ({"mask": "x"}, "mask", "there are no images"),
        ({"output": "text", "n": 2}, "n", "must be 1"),
        ({"loras": [{"name": "a", "scal": 1}]}, "loras[0].scal", "Did you mean scale"),
        ({"loras": [{"name": "a"}]}, "loras[0].name", "offers none"),
        ({"output_format": "gif"}, "output_format", "'png', 'webp' or 'jpeg'"),
        ({"files": [picture(0, 400, 2)]}, "images[0]", "400x2, which is too thin"),
        ({"files": [picture(0, 402, 2)]}, "images[0]", "402x2.* 200 times"),
        ({"files": [picture(0, 400, 8)], "exact_size": False}, "images[0]", "makes the output 7232x160"),
    ],
)
def test_bad_input_is_refused_by_field_value_and_rule(model, request_, param, message):
    with pytest.raises(InputError, match=message) as raised:
        plan(model, **request_)
    assert raised.value.param == f"input.{param}"
    str(raised.value).encode()


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(256, 2048))
def test_a_reference_is_always_a_size_that_the_vision_processor_leaves_alone(width, height, resolution):
    size = fit(Size(width, height), resolution, 65_536)
    assert size == size.floored()
    assert 65_536 <= size.pixels < 2 * resolution**2
