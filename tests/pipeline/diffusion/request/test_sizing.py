"""The size that a job delivers, the grid that it draws on, and the noise that it starts from."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from harness.full_size import FAMILIES, configuration, picture
from harness.small_checkpoint import pixels
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.diffusion.request.sizing import drawn_size, reference_size, with_sizes
from inkmill.pipeline.diffusion.runtime.outputs import write_output
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Attachment, Limits
from inkmill.pipeline.pictures.sizes import Size
from tests.pipeline.diffusion.runtime.test_masks import png


@pytest.fixture(scope="module")
def models():
    families = {"2.1": FAMILIES[0], "edit": "qwen-image-edit"}
    return {name: open_model(str(configuration(each)), None, Limits()) for name, each in families.items()}


def sizes(model, shapes=(), **fields):
    """The sizes of the output, of the drawing and of each reference."""
    request = model.input_type(prompt="", images=["file"] * len(shapes), **fields)
    shapes = [Size(*shape) for shape in shapes]
    sized = with_sizes(model.architecture, request, shapes, model.limits)
    references = [reference_size(model.architecture, sized, *each) for each in enumerate(shapes)]
    return [Size(sized.width, sized.height), drawn_size(model.architecture, sized), *references]


@pytest.mark.parametrize(
    ("name", "shapes", "fields", "expected"),
    [
        ("2.1", [], {"size": "1920x1080"}, "1920x1080 1920x1088"),
        ("2.1", [], {"size": "1920x1080", "exact_size": False}, "1920x1056 1920x1056"),
        ("2.1", [], {"aspect_ratio": "16:9", "resolution": 2048}, "2752x1536 2752x1536"),
        ("edit", [(1080, 1350)], {}, "1080x1350 928x1152 928x1152"),
        ("edit", [(1080, 1350)], {"exact_size": False}, "928x1152 928x1152 928x1152"),
        ("edit", [(1920, 1080)], {}, "1920x1080 1376x768 1376x768"),
        ("edit", [(4000, 3000)], {}, "2449x1837 1184x896 1184x896"),
        ("edit", [(16, 24)], {}, "32x48 832x1248 832x1248"),
        ("edit", [(1536, 1152)], {"size": "1536x1152"}, "1536x1152 1536x1152 1536x1152"),
        ("edit", [(1536, 1152)], {"size": "1536x1152", "exact_size": False}, "1536x1152 1536x1152 1184x896"),
        ("edit", [(3840, 2160), (64, 64)], {"width": 1920}, "1920x1080 1920x1088 1920x1088 1024x1024"),
        ("edit", [(1536, 1152)], {"size": "1000x1000"}, "1000x1000 1008x1008 1184x896"),
        ("edit", [(1536, 1152)], {"size": "1024x1024", "mask": "file"}, "1024x1024 1184x896 1184x896"),
        ("2.1", [(64, 64), (514, 556)], {}, "514x556 992x1056 1024x1024 992x1056"),
        ("2.1", [(600, 600)], {"size": "100x100"}, "100x100 256x256 256x256"),
        ("2.1", [(8000, 400)], {}, "4096x205 4096x192 4096x192"),
    ],
)
def test_the_sizes_of_a_job(models, name, shapes, fields, expected):
    assert " ".join(map(str, sizes(models[name], shapes, **fields))) == expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 21), st.integers(1, 21), st.integers(256, 800))
def test_a_ratio_is_right_within_one_percent(models, across, down, resolution):
    size, _ = sizes(models["2.1"], aspect_ratio=f"{across}:{down}", resolution=resolution)
    assert abs(size.width / size.height / Fraction(across, down) - 1) <= 0.01


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(["2.1", "edit"]), st.integers(100, 8000), st.integers(100, 8000))
def test_an_edit_keeps_its_shape_and_its_plan_can_be_sent_again(models, name, width, height):
    size, drawn, reference = planned = sizes(models[name], [(width, height)])
    is_allowed = max(width, height) <= 4096 and width * height <= 4_500_000
    assert size == (width, height) if is_allowed else size.has_shape_of(Size(width, height))
    assert drawn == reference
    assert sizes(models[name], [(width, height)], size=str(size), draw_size=str(drawn)) == planned


@pytest.mark.parametrize("draw_size", ["500x500", "64x64", "4096x4096"])
def test_a_draw_size_that_the_model_cannot_take_is_refused(models, draw_size):
    with pytest.raises(InputError, match="draw_size"):
        sizes(models["2.1"], [(600, 600)], draw_size=draw_size)


def test_the_sandboxs_wide_picture_is_16_to_9(sandbox):
    assert pixels(sandbox.draw(aspect_ratio="16:9", num_inference_steps=1)).shape == (90, 160, 4)


@pytest.mark.parametrize("fields", [{}, {"size": "70x100"}])
def test_an_edit_is_drawn_on_its_references_grid_and_comes_back_at_its_size(editor, fields):
    task = editor.start([picture(0, 70, 100)], num_inference_steps=1, **fields)
    assert task.recipe.references[0].size == task.recipe.size
    assert pixels(editor.finish(task)[0]).shape == (100, 70, 4)


def test_a_model_that_copies_its_reference_shifts_nothing(editor):
    ramps = np.dstack(np.broadcast_arrays(np.arange(150), np.arange(210)[:, None], 0)).astype(np.uint8)
    task = editor.task([png(Image.fromarray(ramps))], size="150x210")
    copy = np.asarray(Image.fromarray(task.recipe.references[0].pixels.numpy()).convert("RGBA"))
    result = pixels(write_output(task.recipe, "model", 0, copy).data)
    assert np.abs(result[..., :3] - ramps.astype(int)).max() <= 1


def noise(bench, files=(), **fields):
    [sample] = bench.task(files, size="64x64", seed=5, **fields).samples
    return sample.drawn.result()


def test_each_edit_of_a_chain_with_one_seed_has_its_own_noise_every_time(bench):
    quick = {"size": "64x64", "seed": 5, "num_inference_steps": 1}
    first = bench.draw(**quick)
    second = bench.draw([first], **quick)
    usual = noise(bench, [picture(0, 64, 64)])
    after_first = noise(bench, [first])
    assert not torch.equal(after_first, usual)
    assert not torch.equal(after_first, noise(bench, [second]))
    assert torch.equal(noise(bench, [first], reference_seeds=[]), usual)
    assert bench.draw([first], **quick) == second


def test_only_the_output_with_the_references_seed_is_given_other_noise(bench):
    request = {"prompt": "", "images": ["file"], "seed": 4, "n": 3}
    plan = bench.model.plan(bench.model.parse(request), [Attachment(picture(0, 64, 64), "job:made", 5)])
    assert (plan.input["reference_seeds"], plan.warnings) == ([5], [])
