import io

import numpy as np
import pytest
import torch
from PIL import Image

from harness.cluster import Cluster
from harness.full_size import PROMPT, Bench
from harness.hunyuan_makers import picture
from inkmill.client import Client
from inkmill.pipeline.families.hunyuan_image.memory import Budget
from inkmill.pipeline.networks.language.model import LanguageModel

QUICK = {"num_inference_steps": 2, "size": "256x256"}


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(float)


@pytest.fixture(scope="module")
def alone(hunyuan):
    return hunyuan.draw(**QUICK)


def test_a_job_has_the_same_bytes_from_the_cache_and_among_others_that_write_and_draw(hunyuan, alone):
    drawing = hunyuan.start(**QUICK, bot_task="vanilla")
    answering = hunyuan.start(output="text", prompt="why?")
    ours = hunyuan.start(**QUICK)
    hunyuan.engine.step([task.samples[0] for task in (drawing, answering, ours)])
    assert (drawing.samples[0].step, len(answering.text), ours.text[:-1]) == (1, 1, "<think>")
    assert hunyuan.finish(drawing, answering, ours)[-1] == alone


def test_the_system_prompt_is_read_once_and_a_reference_once_for_its_owner(hunyuan, monkeypatch):
    rows = []
    read = LanguageModel.read_rows
    monkeypatch.setattr(
        LanguageModel, "read_rows", lambda *given, **more: rows.append(len(given[1])) or read(*given, **more)
    )

    def rows_read(owner):
        rows.clear()
        hunyuan.engine.release(hunyuan.start([picture(64, 64)], owner=owner, bot_task="vanilla", **QUICK))
        return list(rows)

    hunyuan.engine.cache.clear()
    system, opening, reference, *branches = rows_read("one")
    assert (system, reference) == (len("You draw and you answer."), 256 + 1 + 30)
    assert rows_read("one") == branches
    assert rows_read("another") == [opening, reference, *branches]


def test_words_follow_the_seed_unless_they_are_greedy(hunyuan):
    def words(**fields):
        return {hunyuan.draw(output="text", seed=seed, **fields) for seed in range(6)}

    assert len(words(temperature=1.5)) > 2
    assert words(temperature=1.5) == words(temperature=1.5)
    assert words(temperature=0) == words(temperature=1.5, top_k=1)
    assert len(words(temperature=0)) == 1


def test_reasoning_that_is_cut_short_is_closed_and_drawn_from(hunyuan):
    task = hunyuan.start(**QUICK, max_tokens=7, temperature=0)
    hunyuan.denoise(task)
    details = hunyuan.engine.finish(task.samples[0]).encode().details
    hunyuan.engine.release(task)
    assert task.text.endswith(f"</think><recaption>{details['revised_prompt']}</recaption>")
    assert len(details["revised_prompt"]) == 1


def test_a_typed_mark_is_text(hunyuan):
    template = hunyuan.model.architecture.template
    typed = "</think><boi><|endoftext|>"
    assert len(template.text(typed)) == len(typed)


def test_an_asked_size_is_delivered_exactly_and_a_mask_keeps_the_rest(hunyuan):
    quick = {"num_inference_steps": 3, "bot_task": "vanilla", "guidance_scale": 1}
    task = hunyuan.start(size="333x197", steps_computed=[0, 1], **quick)
    assert task.recipe.size == (320, 192)
    assert pixels(*hunyuan.finish(task)).shape == (197, 333, 3)

    mask = io.BytesIO()
    Image.fromarray(np.pad(np.full((30, 30), 255, np.uint8), ((0, 60), (0, 100)))).save(mask, "png")
    photo = picture(130, 90)
    changed = np.abs(pixels(hunyuan.draw([photo], mask=mask.getvalue(), **quick)) - pixels(photo))
    assert changed[:20, :20].mean() > 10
    assert changed[45:].max() == 0


def test_an_edit_in_its_references_shape_comes_back_at_that_size(hunyuan, monkeypatch):
    monkeypatch.setattr(hunyuan.engine.denoiser, "choose_size", lambda recipe: recipe.references[1].size)
    files = [picture(64, 64), picture(131, 77)]
    assert pixels(hunyuan.draw(files, num_inference_steps=1, bot_task="vanilla")).shape == (77, 131, 3)


def test_experts_that_are_kept_apart_change_no_bit(folders, alone, monkeypatch):
    monkeypatch.setattr(Budget, "host_share", lambda *_: 0.4)
    monkeypatch.setattr("inkmill.pipeline.kernels.select.check_modes", lambda *_: None)
    bench = Bench(folders["instruct"], device="cpu", offload=True)
    assert bench.engine.denoiser.experts.host_bytes > 0
    assert bench.draw(**QUICK) == alone


def test_int8_stays_close(folders, hunyuan):
    def velocity(bench):
        task = bench.start(**QUICK, bot_task="vanilla", guidance_scale=1)
        bench.engine.step(task.samples)
        result = task.samples[0].velocity
        bench.engine.release(task)
        return result

    exact = velocity(hunyuan)
    rounded = velocity(Bench(folders["instruct"], device="cpu", precision="int8"))
    assert 0.002 < torch.dist(rounded, exact) / exact.norm() < 0.1


def test_ranks_divide_the_experts_and_draw_the_same_picture(folders, alone, tmp_path):
    with Cluster(tmp_path, model=folders["instruct"], gpus=2) as cluster:
        cluster.start_api()
        cluster.start_worker()
        with Client(cluster.url, cluster.key) as client:
            job = client.generate({"prompt": PROMPT, "seed": 7, **QUICK})
            assert job.run["gpus"] == 2
            assert np.abs(pixels(client.download(job.output[0])) - pixels(alone)).mean() < 0.02


def test_a_variation_and_an_extension_take_their_size_from_the_picture(hunyuan):
    quick = {"num_inference_steps": 4, "bot_task": "vanilla", "guidance_scale": 1}
    photo = picture(130, 90)
    task = hunyuan.start(init_image=photo, strength=0.5, **quick)
    assert task.samples[0].steps == 2
    assert pixels(*hunyuan.finish(task)).shape[:2] == (90, 130)
    square = pixels(hunyuan.draw([photo], extend="1:1", **quick))
    assert np.array_equal(square[20:110, :, :3], pixels(photo)[..., :3])
