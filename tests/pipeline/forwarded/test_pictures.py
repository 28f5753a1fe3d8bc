import base64
import threading

import pytest
from PIL import ExifTags, Image

from harness.omni import THOUGHTS, WORDS, Twist, colour
from harness.waiting import until
from tests.pipeline.forwarded.models import MODELS, opened, picture, submit


def test_a_plain_job_sends_only_what_was_asked_and_one_seed_for_each_output(front, omni):
    job = front.finish(submit(front, "plain", prompt="two kites", n=2, seed=7, size="64x32"))

    sent = {"model": "maker/any", "prompt": "two kites", "size": "64x32", "response_format": "b64_json"}
    assert [call.fields for call in omni.heard("two kites")] == [sent | {"seed": 7}, sent | {"seed": 8}]
    assert omni.heard("two kites")[0].authorization == "Bearer upstream-key"
    assert [(each["seed"], each["width"], each["height"]) for each in job["output"]] == [
        (7, 64, 32),
        (8, 64, 32),
    ]
    assert [opened(front, job, i).getpixel((0, 0)) for i in (0, 1)] == [(*colour(7), 255), (*colour(8), 255)]


def test_an_edit_gets_upright_references_in_order_and_a_megapixel_in_the_first_ones_shape(front, omni):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    images = [picture((80, 20), kind="JPEG", exif=turned), picture(fill=(0, 0, 0, 0), mode="RGBA")]
    job = submit(front, "edit", prompt="join them", images=images, output_format="jpeg")
    job = front.finish(job)

    [call] = omni.heard("join them")
    assert [(each.format, each.mode, each.size) for each in call.pictures] == [
        ("PNG", "RGB", (20, 80)),
        ("PNG", "RGB", (40, 20)),
    ]
    assert call.pictures[1].getpixel((0, 0)) == (255, 255, 255)
    wanted = {"size": "512x2048", "num_inference_steps": 40, "true_cfg_scale": 4, "negative_prompt": " "}
    assert wanted.items() <= call.fields.items()
    assert (opened(front, job).format, opened(front, job).size) == ("JPEG", (32, 128))
    assert all(label.startswith("sha256:") for label in job["input"]["images"])


@pytest.mark.parametrize("model", ["edit", "hunyuan"])
def test_the_upstream_is_not_sent_the_seed_that_made_the_reference(front, omni, model):
    first = front.finish(submit(front, model, prompt="first", images=[picture()], seed=5))
    prompt = f"again, with {model}"
    edit = front.finish(submit(front, model, prompt=prompt, images=[f"job:{first['id']}"], seed=5))
    [call] = omni.heard(prompt)
    assert int(call.fields["seed"]) != edit["output"][0]["seed"] == 5


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("edit", {"true_cfg_scale": 7, "negative_prompt": ""}, {"true_cfg_scale": 7, "negative_prompt": " "}),
        ("edit", {"true_cfg_scale": 1}, {"true_cfg_scale": 1}),
        (
            "edit",
            {"true_cfg_scale": 0, "negative_prompt": "a"},
            {"true_cfg_scale": 1, "negative_prompt": "a"},
        ),
        ("plain", {"true_cfg_scale": 3}, {"true_cfg_scale": 3, "negative_prompt": " "}),
        ("hunyuan", {}, {"guidance_scale": 2.5}),
        ("hunyuan", {"guidance_scale": 0}, {"guidance_scale": 1}),
    ],
)
def test_the_scale_alone_decides_whether_the_upstream_guides(front, omni, model, given, sent):
    prompt = f"guidance of {model} {given}"
    front.finish(submit(front, model, prompt=prompt, images=[picture()], **given))
    [call] = omni.heard(prompt)
    guidance = call.fields.keys() & {"true_cfg_scale", "negative_prompt", "guidance_scale"}
    assert {name: call.fields[name] for name in guidance} == sent


def test_hunyuan_draws_with_its_task_system_prompt_and_guidance(front, omni, openai):
    extra = {"bot_task": "recaption", "use_system_prompt": "en_recaption", "guidance_scale": 2.5, "seed": 3}
    answer = openai.images.generate(model="hunyuan", prompt="a harbour", extra_body=extra)

    [call] = omni.heard("a harbour")
    assert call.path == "images/generations"
    assert (extra | {"model": MODELS["hunyuan"][1], "num_inference_steps": 50}).items() <= call.fields.items()
    assert base64.b64decode(answer.data[0].b64_json).startswith(b"\x89PNG")


def test_hunyuans_reasoning_is_an_event_before_the_edit_ends_and_stays_on_the_job(front, omni):
    go_on = threading.Event()
    prompt = omni.twist("add a kite", Twist(hold=go_on))
    job = submit(front, "hunyuan", prompt=prompt, images=[picture()] * 3, system_prompt="Be brief.")
    with front.http.stream("GET", f"/v1/jobs/{job['id']}/events") as events:
        assert any(THOUGHTS[0] in line for line in events.iter_lines())
    [call] = omni.heard(prompt)
    assert not call.finished
    go_on.set()

    job = front.finish(job)
    assert job["text"] == job["output"][0]["reasoning"] == "".join(THOUGHTS)
    assert job["output"][0]["revised_prompt"] == "A red kite, 风筝."
    assert {
        "bot_task": "think",
        "sys_type": "custom",
        "system_prompt": "Be brief.",
    }.items() <= call.fields.items()
    assert len(call.pictures) == 3


def test_hunyuan_answers_about_a_picture_while_it_writes(omni, openai):
    go_on = threading.Event()
    prompt = omni.twist("what is this?", Twist(hold=go_on))
    parts = [
        {"type": "text", "text": prompt},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture()}"}},
    ]
    stream = openai.chat.completions.create(
        model="hunyuan", messages=[{"role": "user", "content": parts}], modalities=["text"], stream=True
    )
    pieces = filter(None, (chunk.choices[0].delta.content for chunk in stream))
    assert next(pieces) == WORDS[0]
    go_on.set()

    assert list(pieces) == WORDS[1:]
    [call] = omni.heard(prompt)
    assert call.fields["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


def test_hunyuan_answers_text_with_text_and_half_an_answer_is_asked_for_again(front, omni):
    prompt = omni.twist("and then?", Twist(ending=["[DONE]"]))
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    job = submit(front, "hunyuan", prompt=prompt, output="text", history=history, system_prompt="Be brief.")
    job = front.finish(job)

    assert (job["attempts"], job["text"], job["output"][0]["completion_tokens"]) == (2, "It is a kite.", 4)
    assert front.download(job) == b"It is a kite."
    assert omni.heard(prompt)[1].fields["messages"][:3] == [
        {"role": "system", "content": "Be brief."},
        *history,
    ]


@pytest.mark.parametrize("given", [{}, {"temperature": 0}, {"temperature": 1.5, "top_p": 0.5, "top_k": 7}])
def test_hunyuans_answer_is_sampled_as_the_job_or_else_the_checkpoint_says(front, omni, given):
    prompt = f"sampled with {given}"
    front.finish(submit(front, "hunyuan", prompt=prompt, output="text", seed=3, **given))
    [call] = omni.heard(prompt)
    usual = {"temperature": 0.6, "top_p": 0.95, "top_k": 1024, "max_tokens": 1024, "seed": 3}
    assert call.fields["sampling_params_list"] == [usual | given]


def test_an_error_inside_a_stream_counts_by_the_status_that_it_carries(front, omni):
    def broken(status):
        error = {"object": "error", "error": {"message": "No such ratio.", "type": "Error", "code": status}}
        return Twist(ending=[error, "[DONE]"])

    prompt = omni.twist("fail inside", broken(500), broken(400))
    job = front.finish(submit(front, "hunyuan", prompt=prompt, images=[picture()]), "failed")
    assert (job["attempts"], job["error"]["message"]) == (2, "The upstream answered 400: No such ratio.")


def test_canceling_a_job_hangs_up_on_the_upstream(front, omni):
    prompt = omni.twist("never mind", Twist(hold=threading.Event()))
    job = submit(front, "plain", prompt=prompt)
    [call] = until(lambda: omni.heard(prompt))
    front.http.post(f"/v1/jobs/{job['id']}/cancel")

    until(lambda: call.abandoned)
    assert front.finish(job, "canceled")["output"] == []


def test_a_prompt_that_is_too_long_for_the_upstream_is_not_tried_again(front):
    job = front.finish(submit(front, "edit", prompt="a " * 1025, images=[picture()]), "failed")
    assert (job["attempts"], job["error"]["code"]) == (1, "upstream_refused")
