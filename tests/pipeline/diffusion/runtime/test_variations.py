"""Starting from a picture, extending one, and drawing behind a cut-out."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from harness.full_size import PROMPT, Bench, picture
from harness.small_checkpoint import pixels
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.local import plan_job
from tests.pipeline.diffusion.runtime.test_masks import mask, png


@pytest.fixture(scope="module")
def drawer(qwen_image):
    return Bench(qwen_image, device="cpu")


def distance(first, second):
    return np.abs(np.asarray(first, float)[..., :3] - np.asarray(second, float)[..., :3]).mean()


def test_strength_draws_what_diffusers_img2img_draws(drawer, qwen_image, monkeypatch):
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_img2img as theirs

    monkeypatch.setattr(theirs, "retrieve_latents", partial(theirs.retrieve_latents, sample_mode="argmax"))
    reference = theirs.QwenImageImg2ImgPipeline.from_pretrained(qwen_image, dtype=torch.float32)
    photo = picture(0, 96, 64)
    drawn = []
    for strength in (0.3, 0.75):
        job = {"strength": strength, "width": 96, "height": 64, "num_inference_steps": 5, "true_cfg_scale": 1}
        generator = torch.Generator().manual_seed(7)
        (wanted,) = reference(PROMPT, image=Image.open(io.BytesIO(photo)), generator=generator, **job).images
        drawn.append(pixels(drawer.draw(init_image=photo, **job)))
        assert distance(drawn[-1], wanted) < 0.05
    assert distance(*drawn) > 1


def test_a_low_strength_keeps_the_picture_and_a_full_one_replaces_it(sandbox):
    photo = sandbox.draw(prompt="a red circle on a white background")
    job = {"prompt": "a green square on a black background", "seed": 3}
    assert distance(pixels(sandbox.draw(init_image=photo, strength=0.1, **job)), pixels(photo)) < 5
    assert (
        distance(pixels(sandbox.draw(init_image=photo, strength=1, **job)), pixels(sandbox.draw(**job))) < 0.1
    )


def test_an_edit_starts_from_a_picture_which_is_not_a_reference_and_gives_the_size(editor):
    reference, photo, other = picture(0, 80, 60), picture(1, 64, 96), picture(2, 64, 96)
    draw = partial(editor.draw, [reference], resolution=80, num_inference_steps=4)
    whole = [pixels(draw(init_image=start, strength=1)) for start in (photo, other)]
    half = [pixels(draw(init_image=start, strength=0.5)) for start in (photo, other)]
    assert half[0].shape == (96, 64, 4)
    assert distance(*whole) < 0.1 < 1 < distance(*half)
    assert distance(whole[0], pixels(draw(size="64x96"))) < 0.1


@pytest.mark.parametrize(
    ("computed", "planned"), [(None, None), (9, None), (3, [15, 16, 19]), ([0, 9, 17], [15, 17])]
)
def test_a_variation_takes_and_costs_only_its_steps(sandbox, computed, planned):
    job = {"init_image": picture(0, 90, 60), "num_inference_steps": 20}
    whole, _ = plan_job(sandbox.model, "a", job | {"strength": 1})
    job |= {"strength": 0.25, "steps_computed": computed}
    plan, _ = plan_job(sandbox.model, "a", job)
    assert (plan.steps, plan.input["steps_computed"], plan.warnings) == (5, planned, [])
    task = sandbox.start(**job)
    assert task.recipe.costs.steps == len(planned or range(5))
    assert task.cost == pytest.approx(plan.cost)
    assert plan.cost < whole.cost
    assert pixels(sandbox.finish(task)[0]).shape == (60, 90, 4)


@pytest.mark.parametrize(
    ("name", "field"),
    [("bench", "images"), ("bench", "init_image"), ("editor", "images"), ("drawer", "init_image")],
)
def test_extending_and_masking_keep_the_original_exactly(name, field, request):
    photo = picture(0, 101, 70)
    job = {field: [photo] if field == "images" else photo, "resolution": 96, "num_inference_steps": 2}
    draw = partial(request.getfixturevalue(name).draw, **job)
    tall = pixels(draw(extend="4:5"))
    assert tall.shape == (126, 101, 4)
    assert np.array_equal(tall[28:98, :, :3], pixels(photo))
    assert tall[:28, :, :3].mean() < 240
    wide = pixels(draw(extend="121x70", mask=mask((101, 70), (0, 0, 49, 69))))
    assert np.array_equal(wide[:, 60:111, :3], pixels(photo)[:, 50:])
    assert distance(wide[:, 10:60], pixels(photo)[:, :50]) > 5


def test_a_cutout_lies_over_its_new_background_by_its_own_alpha(editor):
    cutout = np.full((64, 64, 4), (200, 30, 30, 0), np.uint8)
    cutout[..., 3] = np.clip(np.arange(64) * 8 - 128, 0, 255)
    cutout[cutout[..., 3] == 0] = (0, 255, 0, 0)  # The old background, which must not show.
    file = png(Image.fromarray(cutout))
    job = {"resolution": 64, "num_inference_steps": 2}
    task = editor.start([file], mask_mode="cutout", **job)
    alpha = cutout[..., 3:] / 255
    over_blue = np.asarray(task.recipe.inpainting.paste(Image.new("RGBA", (64, 64), "blue")))
    assert np.abs(over_blue - (alpha * (200, 30, 30, 255) + (1 - alpha) * (0, 0, 255, 255))).max() <= 1
    (drawn,) = editor.finish(task)
    assert pixels(drawn)[..., 3].min() == 255
    assert np.array_equal(pixels(drawn)[:, 48:], cutout[:, 48:])
    assert editor.draw([file], mask=file, **job) == drawn


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"extend": "4:5", "images": []}, "around a picture"),
        ({"extend": "tall"}, "a ratio such as"),
        ({"extend": "32x900"}, "does not fit"),
        ({"extend": "90000x90000"}, "megapixels"),
        ({"mask_mode": "cutout"}, "no transparent part"),
        ({"extend": "4:5", "init_image": picture(0, 64, 64)}, "the output's shape"),
    ],
)
def test_refusals_name_their_cause(sandbox, job, words):
    with pytest.raises(InputError, match=words):
        plan_job(sandbox.model, "a", {"images": [picture(0, 64, 64)]} | job)
