import json
import shutil
from functools import partial

import pytest

from harness.hunyuan_full_size import configuration
from harness.hunyuan_makers import picture
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.device.gpus import Gpu
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.families.hunyuan_image.config import ModelConfig
from inkmill.pipeline.family import Attachment, Limits

H100 = Gpu("H100", int(79.6 * 2**30))
H200 = Gpu("H200", int(140.4 * 2**30))


def plan(folder, files=(), **fields):
    model = open_model(str(folder), None, Limits())
    parsed = model.parse({"prompt": "a kite", "images": ["data:,"] * len(files), **fields})
    return model.plan(parsed, [Attachment(data, "file") for data in files])


@pytest.fixture(scope="module")
def published():
    return configuration()


def test_defaults_are_the_checkpoints_and_the_size_is_left_to_the_model(published):
    planned = plan(published)
    wanted = {"bot_task": "think_recaption", "guidance_scale": 2.5, "num_inference_steps": 50, "width": None}
    assert wanted.items() <= planned.input.items()
    assert (planned.input["max_tokens"], planned.warnings, planned.native_only) == (2048, [], False)


def test_costs_are_near_the_measured_times(published):
    drawing = {"bot_task": "vanilla", "size": "1024x1024"}
    assert plan(published, **drawing).cost == pytest.approx(11.5, rel=0.2)
    assert plan(configuration(distilled=True), **drawing).cost == pytest.approx(1.2, rel=0.2)


def test_it_has_the_makers_37_sizes(published):
    sizes = open_model(str(published), None, Limits()).architecture.config.sizes
    assert len(set(sizes)) == 37
    assert [sizes[index] for index in (0, 12, 16, 32, 36)] == [
        (2048, 512),
        (1280, 768),
        (1024, 1024),
        (512, 2048),
        (1280, 720),
    ]


def test_the_four_extra_sizes_do_not_follow_the_base_size_as_in_the_makers_code():
    assert ModelConfig(image_base_size=256).sizes[33:] == ModelConfig().sizes[33:]


@pytest.mark.parametrize(
    ("files", "fields", "is_idle"),
    [
        (0, {}, True),
        (0, {"size": "640x480"}, True),
        (0, {"output": "text"}, True),
        (1, {}, True),
        (1, {"width": 640}, True),
        (1, {"width": 640, "exact_size": False}, True),
        (0, {"width": 640}, False),
        (0, {"aspect_ratio": "4:3"}, False),
        (1, {"aspect_ratio": "4:3"}, False),
    ],
)
def test_resolution_is_warned_of_just_where_it_changes_nothing(published, files, fields, is_idle):
    low, high = (plan(published, [picture(64, 64)] * files, resolution=side, **fields) for side in (512, 768))
    sizes = {(each.input["width"], each.input["height"], each.input["draw_size"]) for each in (low, high)}
    assert [warning.split()[0] for warning in low.warnings] == ["input.resolution"] * is_idle
    assert (len(sizes) == 1) == is_idle or "output" in fields


def test_a_draw_size_that_is_not_drawn_is_warned_of(published):
    edit = partial(plan, published, [picture(64, 64)], size="640x640")
    assert edit(draw_size="1024x1024").warnings == []
    assert [warning.split()[0] for warning in edit(draw_size="512x512").warnings] == ["input.draw_size"]


@pytest.mark.parametrize(
    "fields",
    [{"loras": [{"name": "ink"}]}, {"negative_prompt": "fog"}, {"true_cfg_scale": 4}, {"rewrite": "think"}],
)
def test_another_models_field_is_refused_by_name(published, fields):
    with pytest.raises(InputError) as refusal:
        plan(published, **fields)
    assert refusal.value.param == f"input.{next(iter(fields))}"


def test_only_what_an_upstream_cannot_do_needs_a_native_worker(published):
    assert plan(published, temperature=0).native_only
    assert not plan(published, temperature=0, top_k=5, output="text").native_only
    assert plan(published, [picture(64, 64)], bot_task="vanilla").native_only
    assert not plan(published, [picture(64, 64)], size="512x512").native_only


@pytest.mark.parametrize(
    ("gpu", "options", "advice"),
    [
        (H200, {"precision": "int8"}, None),
        (H100, {"precision": "int8", "offload": True}, None),
        (H100, {"gpus": 3}, None),
        (H200, {}, r"It would fit with --precision int8 \(lossy\), or --offload .* or --gpus 2"),
        (
            H100,
            {"precision": "int8"},
            "It would fit with --offload .* or --precision int8 --offload, or --gpus 3",
        ),
        (Gpu("T4", 15 * 2**30), {"offload": True}, "Use a larger GPU"),
    ],
)
def test_a_card_that_cannot_hold_it_is_told_what_would_fit(published, monkeypatch, gpu, options, advice):
    monkeypatch.setattr("inkmill.pipeline.families.hunyuan_image.model.chosen_gpu", lambda _: gpu)
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 2**26, "SC_PAGE_SIZE": 4096}.get)
    architecture = open_model(str(published), None, Limits()).architecture
    if advice is None:
        architecture.check_fit(EngineOptions(**options))
        return
    with pytest.raises(SetupError, match=advice):
        architecture.check_fit(EngineOptions(**options))


def test_the_base_model_is_refused_before_any_weights(published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "base")
    (folder / "generation_config.json").write_text(json.dumps({"sequence_template": "pretrain"}))
    with pytest.raises(SetupError, match="sequence_template"):
        open_model(str(folder), None, Limits()).check_device(EngineOptions(device="cpu"))
