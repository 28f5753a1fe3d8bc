import base64
import random

import numpy as np
import pytest
import torch

from harness.full_size import Bench, picture
from harness.random_checkpoint import RandomLoras
from harness.small_checkpoint import difference, pixels
from inkmill.pipeline.catalog import find_family, open_model
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.families.qwen_image import modulation
from inkmill.pipeline.family import Attachment, Limits
from inkmill.pipeline.pictures.sizes import Size
from tests.pipeline.diffusion.runtime.test_engine import spy
from tests.pipeline.diffusion.runtime.test_masks import mask

A, B, C = (picture(seed, 80, 60) for seed in range(3))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_picture_keeps_its_bytes_alone_in_any_batch_and_from_the_cache(qwen_image_edit, editor, precision):
    bench = Bench(
        qwen_image_edit,
        RandomLoras(editor.model.architecture.layouts(), 4),
        device="cpu",
        precision=precision,
    )
    draw = random.Random(0)
    jobs = [
        {
            "prompt": "kite " * draw.randrange(9),
            "size": f"{16 * draw.randint(2, 7)}x{16 * draw.randint(2, 7)}",
            "num_inference_steps": 4,
            "steps_computed": draw.choice([None, [0, 1, 3]]),
            "true_cfg_scale": draw.choice([1, 4]),
            "loras": [{"name": RandomLoras.NAME}] * (index % 2),
            "files": draw.sample([A, B, C], draw.randint(1, 2)),
        }
        for index in range(4)
    ]
    alone = []
    for job in jobs:
        bench.engine.cache.clear()
        alone.append(bench.draw(**job))
    for _ in ("mostly missed", "all from the cache"):
        tasks = []
        for job in jobs:
            tasks.append(bench.start(**job))
            running = [sample for task in tasks for sample in task.samples if sample.step < sample.steps]
            bench.engine.step(draw.sample(running, len(running)))
        assert bench.finish(*tasks) == alone


def test_references_prompts_and_timesteps_are_each_computed_once(editor, monkeypatch):
    denoiser = editor.engine.denoiser
    editor.engine.cache.clear()
    watched = [
        (denoiser.encoder.tower, "see"),
        (denoiser.vae, "encode"),
        (denoiser.encoder, "read"),
        (modulation, "fetched"),
    ]
    calls = [spy(monkeypatch, *each) for each in watched]

    def work(files, **request):
        editor.draw(files, true_cfg_scale=1, **request)
        counts = [len(each) for each in calls]
        [each.clear() for each in calls]
        return counts

    assert work([A, B]) == [2, 2, 1, 6]  # Each of 3 layers has a modulation for each stream.
    assert work([A, B], seed=9) == [0, 0, 0, 0]
    assert work([B, A], prompt="another") == [0, 0, 1, 0]
    assert work([A], owner="someone else") == [1, 1, 1, 0]


def test_a_mask_keeps_the_original_outside_it_while_the_picture_forms(editor):
    original, marks = picture(0, 96, 64), mask((96, 64), (0, 0, 31, 63))
    task = editor.start([original], mask=marks, size="96x64", resolution=80)
    editor.denoise(task)
    grid = task.samples[0].latents.view(4, 6, -1)
    kept = task.recipe.unmasked.latents.view(4, 6, -1)
    assert torch.equal(grid[:, 2:], kept[:, 2:])
    assert not torch.isclose(grid[:, :2], kept[:, :2]).all(dim=-1).any()
    assert len(task.recipe.references) == 1
    after = pixels(editor.finish(task)[0])
    assert np.array_equal(after[:, 32:, :3], pixels(original)[:, 32:])
    assert np.abs(after[:, :32, :3] - pixels(original)[:, :32]).mean() > 10


@pytest.mark.parametrize("rows", [1, 3])
def test_decoding_in_strips_is_exact(editor, rows):
    size, vae = Size(48, 16 * 11), editor.engine.denoiser.vae
    latents = torch.randn(size.tokens, 20, generator=torch.Generator().manual_seed(0))
    whole, strips = (vae.decode(latents, size, limit) for limit in (size.pixels, 48 * 16 * rows))
    torch.testing.assert_close(strips, whole, atol=5e-5, rtol=0)


def test_outputs_and_previews_are_opaque_and_image_i_has_seed_plus_i(editor):
    task = editor.start([A], n=2, seed=5)
    editor.engine.step(task.samples)
    assert pixels(editor.engine.preview(task.samples[0]).encode().data).shape[2] == 3
    files = editor.finish(task)
    assert files[1] == editor.draw([A], seed=6)
    assert pixels(files[0])[..., 3].min() == 255


def test_two_ranks_draw_what_one_does(cluster, qwen_image_edit, editor):
    cluster.settings |= {"model": qwen_image_edit}
    cluster.start_api()
    cluster.start_worker(gpus=2)
    request = {
        "prompt": "kite",
        "seed": 1,
        "width": 48,
        "height": 80,
        "num_inference_steps": 4,
        "negative_prompt": "",
        "steps_computed": [0, 1, 3],
    }
    job = cluster.finish(
        cluster.submit(**request, images=[base64.b64encode(data).decode() for data in (A, B)])
    )
    assert job["run"]["gpus"] == 2
    assert difference(cluster.download(job), editor.draw([A, B], **request)) < 0.05


def plan(model, files=(), **request):
    request = {"prompt": "kite", "images": ["file"] * len(files)} | request
    return model.plan(
        model.parse(request), [Attachment(data, "label") for data in [*files, *[A] * ("mask" in request)]]
    )


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"files": [A]}, "draws from text alone"),
        ({"prompt": "\N{KITE}" * 400}, "reads at most 1,024"),
        ({"negative_prompt": "\N{KITE}" * 400}, "input.negative_prompt comes to"),
        ({"background": "transparent"}, "cannot draw transparency"),
        ({"rewrite": "think"}, "cannot write"),
    ],
)
def test_what_the_model_cannot_do_is_refused_at_the_post(qwen_image, request_, message):
    with pytest.raises(InputError, match=message):
        plan(open_model(str(qwen_image), None, Limits()), **request_)


def test_a_checkpoint_names_its_family_and_another_family_refuses_it(qwen_image, qwen_image_edit):
    families = [open_model(str(each), None, Limits()).family for each in (qwen_image, qwen_image_edit)]
    assert families == ["qwen-image", "qwen-image-edit"]
    with pytest.raises(
        SetupError, match="_class_name is QwenImagePipeline, but this family runs QwenImageEditPlus"
    ):
        find_family("qwen-image-edit")(str(qwen_image), None, Limits(), None).load(
            EngineOptions(device="cpu")
        )
    with pytest.raises(SetupError, match="--prefix-fp8"):
        Bench(qwen_image, device="cpu", prefix_fp8="values")


def test_an_edit_needs_no_checkpoint_and_waits_for_a_native_worker_only_if_it_must():
    model = find_family("qwen-image-edit")("a name on the upstream", None, Limits(), None)
    usual = plan(model, [picture(0, 100, 50), B], negative_prompt="")
    assert not usual.native_only
    assert (usual.input["width"], usual.input["height"], usual.input["draw_size"]) == (100, 50, "1440x736")
    assert usual.steps == 40
    assert not plan(model, [A], output_format="webp", output_quality=50).native_only
    for field in (
        {"mask": "file", "mask_mode": "white"},
        {"resolution": 512},
        {"shift": 3},
        {"true_cfg_scale": 30},
    ):
        assert plan(model, [A], **field).native_only
