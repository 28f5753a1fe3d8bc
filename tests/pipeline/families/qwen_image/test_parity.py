"""Agreement with diffusers, through the HTTP API, by the command that operators run."""

import io
import re

import pytest
import torch
from safetensors.torch import load, save_file

from harness.cluster import Cluster
from harness.full_size import Bench, picture
from harness.random_checkpoint import RandomLoras, Shape
from harness.random_qwen_image import SMALL, make_checkpoint
from harness.small_checkpoint import difference
from inkmill.cli.checks.parity import Diffusers
from inkmill.cli.main import main

FROM_TEXT = ["plain", "guided", "non-square", "empty-prompt"]
EDITS = [*FROM_TEXT, "one-reference", "alpha-reference", "four-references"]


@pytest.fixture(scope="module")
def edit_2509(tmp_path_factory):
    """It has no zero_cond_t, and differs from the other checkpoints in every dimension."""
    shape = Shape(
        transformer={
            "num_layers": 2,
            "num_attention_heads": 3,
            "attention_head_dim": 20,
            "axes_dims_rope": [4, 6, 10],
        },
        vae={
            "base_dim": 6,
            "z_dim": 7,
            "dim_mult": [1, 2, 2, 4],
            "num_res_blocks": 2,
            "temperal_downsample": [True, False, True],
        },
        text=SMALL.text
        | {"hidden_size": 80, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 1}
        | {"rope_scaling": {"mrope_section": [4, 3, 3], "rope_type": "default"}},
        vision=SMALL.vision | {"depth": 2, "hidden_size": 48, "num_heads": 3, "window_size": 84},
    )
    return make_checkpoint(tmp_path_factory.mktemp("edit-2509"), shape, edits=True)


@pytest.mark.parametrize(
    ("name", "cases"), [("qwen_image", FROM_TEXT), ("qwen_image_edit", EDITS), ("edit_2509", EDITS)]
)
def test_every_case_matches_diffusers(name, cases, request, tmp_path, capsys, monkeypatch):
    checkpoint = request.getfixturevalue(name)
    with Cluster(tmp_path, model=checkpoint) as cluster:
        cluster.start_api()
        cluster.start_worker()
        monkeypatch.setenv("INKMILL_API_KEY", cluster.key)
        status = main(
            ["compare", "--device=cpu", "--steps=3", f"--model={checkpoint}", f"--url={cluster.url}"]
        )
    rows = re.findall(r"^(\S+) +([\d.]+) +\d+ +ok$", capsys.readouterr().out, re.MULTILINE)
    assert (status, [case for case, _ in rows]) == (0, cases)
    assert max(float(mean) for _, mean in rows) < 0.05


def test_a_lora_on_every_layer_and_its_own_sigmas_draw_what_diffusers_draws(
    qwen_image_edit, editor, tmp_path
):
    factors = load(RandomLoras(editor.model.architecture.layouts(), rank=4).read(""))
    save_file(
        {f"transformer.{key}": each.float() for key, each in factors.items()}, tmp_path / "all.safetensors"
    )
    bench = Bench(qwen_image_edit, tmp_path, device="cpu")
    request = {
        "prompt": "a kite",
        "seed": 3,
        "resolution": 64,
        "exact_size": False,
        "sigmas": [1.0, 0.75, 0.5, 0.25],
    }
    files = [picture(0, 80, 60)]
    without = bench.draw(files, **request)
    ours = bench.draw(files, **request, loras=[{"name": "all"}])

    reference, theirs = Diffusers(bench.model, None, "cpu", "fp32"), io.BytesIO()
    reference.pipeline.load_lora_weights(tmp_path, weight_name="all.safetensors")
    reference.draw(request | {"images": files}).save(theirs, "png")
    assert difference(ours, theirs.getvalue()) < 0.05 < 5 < difference(ours, without)
    assert bench.draw(files, **request) == without


def test_pictures_numbered_as_text_would_not_match(editor, monkeypatch):
    """That is the fault in diffusers' own pipeline, which the comparison mends."""
    request = {"prompt": "a kite", "seed": 3, "resolution": 64, "exact_size": False, "num_inference_steps": 3}
    reference, theirs = Diffusers(editor.model, None, "cpu", "fp32"), io.BytesIO()
    monkeypatch.setattr(
        reference.pipeline.text_encoder, "register_forward_pre_hook", lambda *_, **__: torch.no_grad()
    )
    reference.draw(request | {"images": [picture(0, 80, 60)]}).save(theirs, "png")
    assert difference(editor.draw([picture(0, 80, 60)], **request), theirs.getvalue()) > 0.5


ONE, TWO = picture(1, 64, 64), picture(2, 64, 64)


@pytest.mark.parametrize(
    ("first", "second"),
    [({"files": [ONE]}, {"files": [TWO]}), ({"files": [ONE, TWO]}, {"files": [TWO, ONE]})],
    ids=["the reference", "the references' order"],
)
def test_the_edit_checkpoint_is_sensitive_enough_to_show_a_small_mistake(editor, first, second):
    """The comparison allows 0.05, and a mistake must move the picture fifty times as far."""
    assert difference(editor.draw(**first), editor.draw(**second)) > 2.5


def test_one_letter_of_the_prompt_shows(qwen_image):
    bench = Bench(qwen_image, device="cpu")
    assert difference(bench.draw(prompt="a red kite"), bench.draw(prompt="a red kate")) > 5
