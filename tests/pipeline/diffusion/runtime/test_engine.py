import io
import random

import pytest
import torch
from PIL import Image

from harness.full_size import Bench, picture
from harness.small_checkpoint import difference, pixels
from inkmill.pipeline.errors import GenerationError, InputError
from inkmill.pipeline.kernels.formats import Format, KeptLayers
from inkmill.pipeline.kernels.pack import Lane
from inkmill.pipeline.pictures.sizes import Size

A, B, C = (picture(seed, 80, 60) for seed in range(3))


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


@pytest.mark.parametrize("seed", range(4))
def test_a_picture_keeps_its_bytes_whoever_joins_or_leaves_its_batch(bench, seed):
    draw = random.Random(seed)
    jobs = [
        {
            "prompt": "kite " * draw.randrange(9),
            "size": f"{32 * draw.randint(1, 5)}x{32 * draw.randint(1, 5)}",
            "num_inference_steps": draw.randint(1, 5),
            **draw.choice([{}, {"negative_prompt": "sea", "true_cfg_scale": 4}]),
            "step_cache": draw.choice([0, 0.9]),
            "files": draw.sample([A, B, C], draw.randrange(3)),
        }
        for _ in range(5)
    ]
    alone = [bench.draw(**job, owner=f"alone {index}") for index, job in enumerate(jobs)]
    tasks = []
    for job in jobs:
        tasks.append(bench.start(**job))
        running = [sample for task in tasks for sample in task.samples if sample.step < sample.steps]
        bench.engine.step(draw.sample(running, len(running)))
    assert bench.finish(*tasks) == alone


def test_image_i_is_the_image_of_seed_plus_i(bench):
    assert bench.finish(bench.start(n=3, seed=10)) == [bench.draw(seed=seed) for seed in (10, 11, 12)]


def test_the_prefix_runs_once_and_each_step_runs_only_the_targets_rows(bench, monkeypatch):
    passes = spy(monkeypatch, bench.engine.denoiser.transformer.blocks, "run")
    task = bench.start([A], size="96x64", n=2, true_cfg_scale=4)
    assert [pack.lanes[0].causal for _, _, pack, _ in passes] == [True, False, True, True]
    wanted, unwanted = (branch.lane for branch in task.recipe.branches)
    assert wanted.prefix[1] is unwanted.prefix[1]
    passes.clear()
    bench.finish(task)
    assert {tuple(lane.rows for lane in pack.lanes) for _, _, pack, _ in passes} == {(24,) * 4}


def test_a_hit_gives_the_bytes_of_a_miss_and_skips_only_what_it_may(bench, monkeypatch):
    jobs = [([A, B], "one"), ([B, A], "one"), ([C, B], "one"), ([A, B], "two"), ([A, B], "two"), ([A], "two")]
    missed = [
        bench.draw(files, prompt=prompt, owner=str(index)) for index, (files, prompt) in enumerate(jobs)
    ]
    seen = spy(monkeypatch, bench.engine.denoiser.encoder.tower, "see")
    prefilled, work = spy(monkeypatch, bench.engine.denoiser.transformer, "prefill"), []
    for (files, prompt), wanted in zip(jobs, missed, strict=True):
        assert bench.draw(files, prompt=prompt) == wanted
        work.append((len(seen), len(prefilled)))
        seen.clear(), prefilled.clear()
    assert work == [(2, 5), (0, 5), (1, 5), (0, 1), (0, 0), (0, 1)]


def test_the_cache_is_never_shared_between_owners_or_resolutions(bench):
    bench.draw([A])
    hits = bench.engine.cache.hits
    bench.draw([A], owner="someone else")
    bench.draw([A], resolution=96)
    assert bench.engine.cache.hits == hits


def test_the_cache_stays_in_its_budget_and_gives_way_to_a_job(checkpoint):
    bench = Bench(checkpoint, device="cpu", cache_gib=2**-12)
    for seed in range(8):
        bench.draw([picture(seed, 64, 64)], num_inference_steps=1)
        assert 0 < bench.engine.cache.nbytes <= 2**18
    task = bench.task()
    bench.engine.memory_bytes = task.memory_bytes
    bench.engine.start(task)
    assert bench.engine.cache.nbytes == 0


def test_a_jobs_predicted_memory_covers_its_prefix(bench):
    task = bench.start([A, B], prompt="kite " * 200, true_cfg_scale=4, resolution=128)
    held = sum(
        segment.nbytes for segment in {part for lane, _ in task.recipe.branches for part in lane.prefix}
    )
    assert held < task.memory_bytes < 3 * held
    bench.engine.release(task)


def test_a_job_that_could_never_fit_is_refused_with_the_numbers(bench, monkeypatch):
    monkeypatch.setattr(bench.engine, "memory_bytes", 2**20)
    with pytest.raises(InputError, match=r"needs \d+\.\d MiB .* has 1\.0 MiB .*it is 1024"):
        bench.task([A], resolution=1024)


def test_nan_fails_its_own_job_and_no_other(bench):
    wanted, (sound, poisoned) = bench.draw(), (bench.start(), bench.start(seed=8))
    poisoned.samples[0].latents[0, 0] = torch.nan
    bench.denoise(sound, poisoned)
    with pytest.raises(GenerationError, match="NaN"):
        bench.engine.finish(poisoned.samples[0]).encode()
    bench.engine.release(poisoned)
    assert bench.finish(sound) == [wanted]


@pytest.mark.parametrize(
    ("error", "code"), [(torch.OutOfMemoryError, "out_of_memory"), (KeyError, "engine_error")]
)
def test_a_step_that_fails_moves_nothing(bench, monkeypatch, error, code):
    def fail(*_):
        raise error

    wanted, task = bench.draw(), bench.start()
    with monkeypatch.context() as patch:
        patch.setattr(bench.engine.denoiser, "read_out", fail)
        with pytest.raises(GenerationError) as raised:
            bench.engine.step(task.samples)
    assert raised.value.code == code
    assert bench.finish(task) == [wanted]


def test_one_step_draws_a_picture(bench):
    assert pixels(bench.draw(num_inference_steps=1)).std() > 10


@pytest.mark.parametrize("shape", [(514, 556), (1, 1), (3, 590), (1000, 31)])
@pytest.mark.parametrize("resolution", [48, 100])
def test_an_edit_with_no_size_has_its_references_grid(bench, shape, resolution):
    task = bench.start([picture(0, *shape)], resolution=resolution, num_inference_steps=1, exact_size=False)
    (reference,) = task.recipe.references
    assert reference.size.pixels >= 48 * 48
    assert Image.open(io.BytesIO(bench.finish(task)[0])).size == reference.size


@pytest.mark.parametrize("rows", [1, 3, 5])
def test_decoding_in_strips_is_exact(bench, rows):
    size = Size(64, 16 * 14)
    latents = torch.randn(size.tokens, 8, generator=torch.Generator().manual_seed(0))
    whole, strips = (
        bench.engine.denoiser.vae.decode(latents, size, limit) for limit in (size.pixels, 64 * 16 * rows)
    )
    torch.testing.assert_close(strips, whole, atol=2e-5, rtol=0)


def test_previews_change_nothing_and_come_to_resemble_the_picture(sandbox):
    bench = sandbox
    request = {"prompt": "a large red circle on a blue background"}
    wanted, task, previews = bench.draw(**request), bench.start(**request), []
    while task.samples[0].step < task.samples[0].steps - 1:
        bench.engine.step(task.samples)
        previews.append(bench.engine.preview(task.samples[0]).encode())
    assert bench.finish(task) == [wanted]
    preview = Image.open(io.BytesIO(previews[-1].data)).convert("RGB")
    (red, _, blue), (corner_red, _, corner_blue) = preview.getpixel((16, 16)), preview.getpixel((1, 1))
    assert preview.size == (32, 32)
    assert red > blue + 60
    assert corner_blue > corner_red + 60


def test_a_preview_of_a_transparent_picture_is_clear_where_the_picture_is(sandbox):
    task = sandbox.start(prompt="a large red star on a transparent background")
    sandbox.denoise(task)
    alpha = pixels(sandbox.engine.preview(task.samples[0]).encode().data)[..., 3]
    sandbox.engine.release(task)
    assert alpha[:4].mean() < 48
    assert alpha[14:18, 14:18].mean() > 200


def test_the_step_cache_skips_steps_but_never_the_last_and_stays_close(sandbox):
    bench = sandbox
    request = {"prompt": "a red circle on a white background", "num_inference_steps": 24}
    exact, task, computed = bench.draw(**request), bench.start(**request, step_cache=0.05), []
    while task.samples[0].step < 24:
        computed.append(task.samples[0].step)
        bench.engine.step(task.samples)
    assert len(computed) < 20
    assert computed[-1] == 23
    assert 0 < difference(bench.finish(task)[0], exact) < 2


def test_each_layer_reads_its_own_layer_of_an_fp8_prefix(bench):
    task, model = bench.start([A]), bench.engine.denoiser.transformer
    ((lane, modulation),), (sample,) = task.recipe.branches, task.samples
    text, image = lane.prefix
    compressed = type(image)(model.blocks.compress(image.keys), model.blocks.compress(image.values))
    lanes = [lane, Lane(lane.rotation, (text, compressed)), Lane(lane.rotation, (text,))]
    with torch.inference_mode():
        hidden, _ = model.advance(lanes, [sample.latents] * 3, [modulation[0]] * 3)
        exact, lossy, without = (model.read_out(rows, modulation[0], lane) for rows in hidden)
    bench.engine.release(task)
    assert compressed.nbytes == image.nbytes * (16 + 4) // (16 * 4)  # a byte a value, and a scale a head
    assert 0 < (lossy - exact).norm() < 0.2 * (without - exact).norm()


def test_patterns_keep_whole_parts_of_layer_names_in_bf16():
    kept = KeptLayers(["transformer_blocks.3", "layers.*.mlp", "to_k"])

    def is_kept(*names):
        return kept.format_for(Format.INT8, *names) is Format.FULL

    assert not is_kept("transformer_blocks.31.img_mlp.out")
    assert is_kept("transformer_blocks.3.img_mlp.out")
    assert is_kept("transformer_blocks.0.attn.to_q", "transformer_blocks.0.attn.to_k")
    with pytest.raises(RuntimeError, match=r"layers\.\*\.mlp matches no layer"):
        kept.finish()
    assert is_kept("model.language_model.layers.7.mlp.up_proj")
    kept.finish()
