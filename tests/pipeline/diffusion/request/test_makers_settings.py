"""What a request leaves out is filled in as the model's makers fill_in."""

import io
import math
import shutil

import pytest
from safetensors.torch import load, save_file

from harness.full_size import Bench, picture
from harness.random_checkpoint import RandomLoras
from harness.small_checkpoint import difference
from inkmill.cli.checks.parity import Diffusers
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.family import Limits
from tests.pipeline.diffusion.test_model import plan, size_of

GUIDED = {"true_cfg_scale": 4, "negative_prompt": " "}
LIGHTNING = "Qwen-Image-Lightning-4steps-V2.0-bf16"


@pytest.fixture(scope="module")
def painter(qwen_image):
    return Bench(qwen_image, device="cpu")


def by_diffusers(reference, **arguments):
    file = io.BytesIO()
    reference.draw({"seed": 7, "resolution": 64} | arguments).save(file, "png")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "files", "recommended"),
    [
        ("checkpoint", [], {"num_inference_steps": 40, "true_cfg_scale": 1}),
        ("qwen_image", [], {"num_inference_steps": 50, **GUIDED}),
        ("qwen_image_edit", [picture(0, 64, 64)], {"num_inference_steps": 40, **GUIDED}),
    ],
)
def test_a_prompt_alone_gives_diffusers_picture_with_the_makers_settings(
    name, files, recommended, request, tmp_path
):
    folder = shutil.copytree(request.getfixturevalue(name), tmp_path / name)
    (folder / "inkmill.json").write_text('{"defaults": {"resolution": 64}}')
    bench = Bench(folder, device="cpu")
    images = {"images": files} if files else {}
    theirs = by_diffusers(Diffusers(bench.model, None, "cpu", "fp32"), prompt="kite", **recommended, **images)
    assert difference(bench.draw(files, prompt="kite"), theirs) < 0.05
    assert difference(bench.draw(files, prompt="kite", true_cfg_scale=2), theirs) > 1


def test_the_scale_alone_decides_guidance(bench, sandbox, painter):
    for unguided in (bench, sandbox):
        assert unguided.draw(negative_prompt="blur") == unguided.draw() == unguided.draw(true_cfg_scale=1)
    for each in (bench, painter):
        assert each.draw(true_cfg_scale=7) == each.draw(true_cfg_scale=7, negative_prompt=" ") != each.draw()
    assert plan(painter.model, true_cfg_scale=7).warnings == []


def test_a_job_is_priced_as_it_will_run(painter):
    def cost_of_ten_steps(**request):
        longer, shorter = (plan(painter.model, num_inference_steps=steps, **request) for steps in (20, 10))
        return longer.cost - shorter.cost

    assert cost_of_ten_steps() == pytest.approx(2 * cost_of_ten_steps(true_cfg_scale=1))
    assert painter.task(prompt="kite").cost == pytest.approx(plan(painter.model).cost)


def test_qwen_image_reads_all_of_a_prompt_of_900_tokens(painter):
    architecture = painter.model.architecture
    prompt = "kite"
    while sum(map(len, architecture.tokenize(prompt, [], ""))) < architecture.dropped_tokens + 900:
        prompt += " kite" * 5
    reference = Diffusers(painter.model, None, "cpu", "fp32")
    theirs = by_diffusers(reference, prompt=prompt, num_inference_steps=4)
    assert difference(painter.draw(prompt=prompt), theirs) < 0.05


@pytest.mark.parametrize(
    ("ratio", "size"),
    [("1:1", (1328, 1328)), ("16:9", (1664, 928)), ("3:4", (1104, 1472)), ("3:2", (1584, 1056))],
)
def test_qwen_image_has_its_own_sizes_at_1328(painter, checkpoint, ratio, size):
    planned = plan(painter.model, resolution=1328, aspect_ratio=ratio)
    assert (size_of(planned), planned.warnings) == (size, [])
    other = open_model(str(checkpoint), None, Limits())
    assert size_of(plan(other, resolution=1328, aspect_ratio="16:9")) != size


def test_a_fixed_shift_takes_the_place_of_the_checkpoints(painter):
    for size in ("64x64", "256x256"):
        task = painter.task(num_inference_steps=4, shift=3, size=size)
        assert task.recipe.sigmas == pytest.approx([1, 0.9, 0.75, 0.5, 0])
    assert painter.task(sigmas=[1, 0.7, 0.2], shift=1).recipe.sigmas == pytest.approx([1, 0.7, 0.2, 0])


def test_a_lightning_file_alone_draws_as_its_makers_do(qwen_image, painter, tmp_path):
    factors = load(RandomLoras(painter.model.architecture.layouts(), rank=4).read(""))
    named = {f"transformer.{key}": each.float() for key, each in factors.items()}
    save_file(named, tmp_path / f"{LIGHTNING}.safetensors")
    bench = Bench(qwen_image, tmp_path, device="cpu")
    reference = Diffusers(bench.model, None, "cpu", "fp32")
    reference.pipeline.load_lora_weights(tmp_path, weight_name=f"{LIGHTNING}.safetensors")
    shift = math.log(3)  # The makers fix it through the two ends of the dynamic shift.
    reference.pipeline.scheduler.register_to_config(base_shift=shift, max_shift=shift, shift_terminal=None)
    theirs = by_diffusers(reference, prompt="kite", num_inference_steps=4, true_cfg_scale=1)
    assert difference(bench.draw(prompt="kite", loras=[{"name": LIGHTNING}]), theirs) < 0.05
