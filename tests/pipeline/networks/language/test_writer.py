import io

import pytest
import torch
from PIL import Image
from transformers import Qwen3VLForConditionalGeneration, Qwen3VLProcessor

from harness.full_size import Bench, picture
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.families.qwen_image_21.prompts import after_thinking
from inkmill.pipeline.family import Limits

SLOT = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.mark.parametrize("pictures", [0, 1, 2])
def test_greedy_text_is_what_transformers_generates(bench, checkpoint, pictures):
    files = [picture(seed, 64, 64) for seed in range(pictures)]
    history = [{"role": "user", "content": "the sea"}, {"role": "assistant", "content": "blue"}]
    task = bench.start(
        files, prompt="a kite?", output="text", system_prompt="Analyze.", history=history, max_tokens=24
    )
    bench.denoise(task)
    answer = bench.engine.finish(task.samples[0]).encode()
    bench.engine.release(task)

    processor = Qwen3VLProcessor.from_pretrained(checkpoint / "processor")
    turns = [
        ("system", "Analyze."),
        ("user", "the sea"),
        ("assistant", "blue"),
        ("user", SLOT * pictures + "a kite?"),
    ]
    text = (
        "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in turns) + "<|im_start|>assistant\n"
    )
    inputs = processor(
        text=[text], images=[Image.open(io.BytesIO(data)) for data in files] or None, return_tensors="pt"
    )
    model = Qwen3VLForConditionalGeneration.from_pretrained(checkpoint / "text_encoder", dtype=torch.float32)
    length = inputs["input_ids"].shape[1]
    wanted = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, length:].tolist()
    assert len(set(wanted)) > 8
    assert task.writing.ids == wanted
    assert answer.data.decode() == task.text == processor.decode(wanted, skip_special_tokens=True)
    assert (answer.details["finish_reason"], answer.details["prompt_tokens"]) == ("length", length)


def test_texts_that_join_and_leave_a_batch_are_those_written_alone(bench):
    jobs = [{"prompt": prompt, "max_tokens": 4 + 3 * len(prompt)} for prompt in ("a", "sky", "is", "blue")]
    alone = [bench.draw(output="text", **job) for job in jobs]
    tasks = []
    for job in jobs:
        tasks.append(bench.start(output="text", **job))
        bench.engine.step([task.samples[0] for task in tasks])
    assert bench.finish(*tasks) == alone
    assert len(set(alone)) == len(jobs)


def test_writing_ends_at_a_stop_token(bench, monkeypatch):
    task = bench.start(output="text", max_tokens=8)
    bench.finish(task)
    ids = task.writing.ids
    monkeypatch.setattr(bench.model.architecture.template, "stop_tokens", {ids[4]})
    stopped = bench.start(output="text", max_tokens=8)
    bench.finish(stopped)
    assert (stopped.writing.ids, stopped.writing.finish_reason) == (ids[: ids.index(ids[4])], "stop")


def test_a_rewrite_takes_turns_with_another_jobs_steps_and_then_draws_what_it_wrote(bench):
    wanted, other = bench.draw(num_inference_steps=6), bench.start(num_inference_steps=6)
    rewriting, texts = bench.start([picture(0, 64, 64)], rewrite="recaption", max_tokens=12, n=2), []
    for turn in range(1, 7):
        bench.engine.step([*rewriting.samples, *other.samples])
        assert len(rewriting.writing.ids) == other.samples[0].step == turn
        texts.append(rewriting.text)
    assert bench.finish(other) == [wanted]
    bench.denoise(rewriting)
    drawn = bench.engine.finish(rewriting.samples[0]).encode()
    bench.engine.release(rewriting)
    assert all(rewriting.text.startswith(text) for text in texts)
    assert drawn.details["revised_prompt"] == rewriting.text.strip() != ""
    assert drawn.data == bench.draw([picture(0, 64, 64)], prompt=drawn.details["revised_prompt"])


def test_the_system_prompt_and_the_kind_of_rewrite_reach_the_model(bench):
    choices = [
        {"rewrite": "recaption"},
        {"rewrite": "think"},
        {"rewrite": "think", "system_prompt": "Be brief."},
    ]
    assert len({bench.task(**choice).writing.prompt[0] for choice in choices}) == 3


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        (" a kite\n", "a kite"),
        ("<think>hm</think>\n\na kite", "a kite"),
        ("<think>cut sho", ""),
        ("hm</think>", ""),
    ],
)
def test_reasoning_is_never_drawn(text, prompt):
    assert after_thinking(text) == prompt


def test_a_model_that_cannot_write_or_may_not_says_so_and_refuses(checkpoint):
    for model, reason in [
        (open_model("sandbox", None, Limits()), "this model cannot write"),
        (open_model(str(checkpoint), None, Limits(no_writing=True)), "switched writing off"),
    ]:
        assert model.features()["writes"] is False
        for request in ({"rewrite": "think"}, {"output": "text"}):
            with pytest.raises(InputError, match=reason):
                model.parse({"prompt": "a kite"} | request)
    model = open_model(str(checkpoint), None, Limits())
    plan = model.plan(model.parse({"prompt": "", "output": "text"}), [])
    with pytest.raises(InputError, match="--no-writing"):
        Bench(checkpoint, device="cpu", no_writing=True).engine.prepare(plan.input, [], owner="", indexes=[0])
