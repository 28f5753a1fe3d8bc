import json

import pytest
from PIL import Image

from inkmill.pipeline.catalog import find_family
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Limits
from inkmill.pipeline.pictures.inline import data_url
from tests.api.routes.test_loras import adapter
from tests.cli.calls import inkmill
from tests.pipeline.forwarded.models import MODELS, picture, post, recording
from tests.pipeline.pictures.forms import saved

ONE = [picture()]


@pytest.mark.parametrize(
    ("model", "fields", "param", "said"),
    [
        ("plain", {"steps": 4}, "steps", "Did you mean num_inference_steps?"),
        ("plain", {"size": "big"}, "size", "1024x768"),
        ("plain", {"size": "64x64", "width": 32}, "size", "input.width is 32"),
        ("plain", {"size": "4096x4096"}, "size", "4,500,000"),
        ("plain", {"n": True}, "n", "true or false"),
        ("plain", {"n": 11}, "n", "10"),
        ("plain", {"images": [recording(0.01)]}, "images[0]", "a sound file"),
        ("edit", {}, "images", "required"),
        ("edit", {"images": []}, "images", "at least 1"),
        ("edit", {"images": ONE * 5}, "images", "at most 4"),
        ("hunyuan", {"images": ONE * 4}, "images", "at most 3"),
        ("hunyuan", {"bot_task": "cot"}, "bot_task", "think_recaption"),
        ("hunyuan", {"use_system_prompt": "custom"}, "use_system_prompt", "input.system_prompt"),
        ("hunyuan", {"guidance_scale": 21}, "guidance_scale", "20"),
        ("preset", {"prompt": " "}, "prompt", "something to say"),
        ("preset", {"prompt": "a" * 16_001}, "prompt", "16000"),
        ("preset", {"voice": "nobody"}, "voice", "vivian"),
        ("preset", {"language": "Latin"}, "language", "Italian"),
        ("preset", {"task_type": "Base"}, "task_type", "only CustomVoice"),
        ("preset", {"ref_text": "Hello"}, "ref_text", "Base checkpoint"),
        ("design", {}, "instructions", "description"),
        ("clone", {"voice": "nobody"}, "voice", "no such voice"),
        ("clone", {}, "ref_audio", "needs a recording"),
        ("clone", {"ref_audio": recording()}, "ref_text", "x_vector_only_mode"),
        ("clone", {"ref_audio": recording(0.5), "x_vector_only_mode": True}, "ref_audio", "lasts 0.5 s"),
        ("clone", {"ref_audio": recording()[:24], "ref_text": "Hi"}, "ref_audio", "damaged"),
        ("clone", {"ref_audio": picture(), "ref_text": "Hi"}, "ref_audio", "a picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_field_is_refused_at_the_post(front, model, fields, param, said):
    response = post(front, model, **{"prompt": "refuse me"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, f"input.{param}")
    assert said in error["message"]


@pytest.mark.parametrize(
    ("model", "fields", "idle"),
    [
        ("edit", {"images": ONE, "true_cfg_scale": 1, "negative_prompt": "blur"}, "negative_prompt"),
        ("hunyuan", {"output": "text", "bot_task": "recaption"}, "bot_task"),
        ("hunyuan", {"bot_task": "vanilla", "max_tokens": 9}, "max_tokens"),
    ],
)
def test_a_field_with_no_effect_is_warned_of(front, model, fields, idle):
    plan = front.http.post("/v1/jobs/check", json={"model": model, "input": {"prompt": "a"} | fields}).json()
    assert [warning.split()[0] for warning in plan["warnings"]] == [f"input.{idle}"]


def test_hunyuan_offers_no_lora_and_refuses_one_in_a_job_or_as_an_upload(front):
    with front.client(front.create_key()) as http:
        http.put("/v1/loras/ink", content=adapter()).raise_for_status()
        cards = {card["id"]: card for card in http.get("/v1/models").json()["data"]}
        assert (cards["sandbox"]["loras"], cards["hunyuan"].get("loras")) == (["ink"], None)
        assert cards["hunyuan"]["input_schema"]["properties"]["loras"]["x-unavailable"]
        job = {"model": "hunyuan", "input": {"prompt": "a", "loras": [{"name": "ink"}]}}
        for refusal in (http.post("/v1/jobs", json=job), http.put("/v1/loras/a", content=adapter(width=9))):
            assert (refusal.status_code, "takes no LoRA" in refusal.text) == (400, True)


def test_a_variation_by_a_model_that_only_edits_has_its_picture_as_the_reference_too(front):
    given = {"prompt": "a", "image": f"data:image/png;base64,{picture()}", "strength": 0.5}
    reply = front.http.post("/replicate/v1/models/inkmill/edit/predictions", json={"input": given})
    job = front.get(reply.raise_for_status().json())
    front.cancel(job)
    assert (job["status"], job["input"]["images"]) == ("queued", [job["input"]["init_image"]])


def test_the_first_qwen_image_edit_takes_one_reference():
    model = find_family("Qwen-Image-Edit")("Qwen/Qwen-Image-Edit", None, Limits(), None)
    assert len(model.links(model.parse({"prompt": "a", "images": ONE}))) == 1
    with pytest.raises(InputError, match="at most 1"):
        model.parse({"prompt": "a", "images": ONE * 2})


def test_every_model_has_its_own_card_and_load_and_an_unknown_one_is_told_of_them(front):
    cards = {card["id"]: card for card in front.http.get("/v1/models").json()["data"]}
    assert {name: card["family"] for name, card in cards.items()} == {"sandbox": "qwen-image-2.1"} | {
        name: family for name, (family, _) in MODELS.items()
    }
    assert front.fleet()["models"].keys() == cards.keys()
    assert "bot_task" in front.http.get("/openapi.json").text
    for name in ("nonesuch", None):
        assert ", ".join(cards) in post(front, name, prompt="a").json()["error"]["message"]


def test_each_row_of_a_sheet_has_the_fields_of_its_own_model(front, tmp_path):
    def check(rows, *flags):
        (tmp_path / "a.csv").write_text(f"prompt,Model,voice,bot task\n{rows}")
        return inkmill(front, "batch", tmp_path / "a.csv", "--check", *flags)

    mixed = check("a,,,\nb,preset,ryan,\nc,hunyuan,,Recaption\n", "--model", "plain")
    assert [row["input"] for row in json.loads(mixed.out)] == [
        {"prompt": "a"},
        {"prompt": "b", "voice": "ryan"},
        {"prompt": "c", "bot_task": "recaption"},
    ]
    stray = check("a,,ryan,\nb,preset,ryan,\n", "--model", "plain")
    assert "line 2: voice is 'ryan', but its model has no such field" in stray.err
    assert 'line 3: There is no model "flux"' in check("a,,,\nb,flux,,\n", "--model", "plain").err


@pytest.mark.parametrize("model", ["plain", "edit", "hunyuan"])
def test_an_edit_that_gives_one_side_keeps_its_references_shape(front, model):
    def check(**side):
        fields = {"prompt": "a", "images": [data_url(saved(Image.new("RGB", (96, 64))), "image/png")]} | side
        return front.http.post("/v1/jobs/check", json={"model": model, "input": fields}).json()

    assert check(width=768)["input"]["height"] == 512
    assert check(height=512)["input"]["width"] == 768
    assert "6144x4096" in check(height=4096)["error"]["message"]
