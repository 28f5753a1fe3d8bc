"""LoRA files as people have them: spellings, alphas, other kinds, links, and the files beside them."""

import json
from itertools import permutations

import pytest
import torch
from pydantic import BaseModel
from safetensors.torch import save, save_file

from inkmill.api.loras import open_loras
from inkmill.infra.settings import Settings
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.lora.adapters import Adapters
from inkmill.pipeline.lora.fields import Lora
from inkmill.pipeline.lora.library import LoraLibrary, names_for, refuse_others_loras
from inkmill.pipeline.weights.layouts import Layout

LAYER = "transformer_blocks.0.attn.add_k_proj"
FLAT = LAYER.replace(".", "_")
LAYOUTS = {"qkv": Layout(6, {"transformer_blocks.0.attn.add_q_proj": 3, LAYER: 5})}
DOWN, UP = torch.arange(96.0).view(16, 6), torch.arange(80.0).view(5, 16)


class Input(BaseModel):
    prompt: str
    num_inference_steps: int = 40
    sigmas: list[float] | None = None
    shift: float | None = None
    true_cfg_scale: float = 4
    steps_computed: int | None = None
    step_cache: float = 0


def factors(pattern=LAYER + ".lora_{}.weight", words="AB", gain=1.0):
    return {pattern.format(words[0]): DOWN, pattern.format(words[1]): UP * gain}


def store(folder):
    return open_loras(Settings(loras=str(folder)))


def applied(folder, name="it", **request):
    return LoraLibrary(store(folder), LAYOUTS, Input).apply({"loras": [{"name": name}]} | request).request


def update(folder, name="it"):
    """What the file adds to the layer's weights, once the API has let it pass."""
    applied(folder, name)
    adapter = Adapters(LAYOUTS, torch.float32, store(folder)).read([Lora(name=name)]).adapter
    stacked = adapter.updates["qkv"]
    whole = stacked.up @ stacked.down.data
    assert not whole[:3].any()
    return whole[3:]


@pytest.mark.parametrize(
    "content",
    [
        save(factors(), {"alpha": "2"}),
        save(factors(), {"lora_alpha": "2.0", "rank": "16"}),
        save(factors(words=("down", "up")), {"ss_network_alpha": "2"}),
        # musubi-tuner's conversion has multiplied the alpha into the weights.
        save(factors(f"diffusion_model.{LAYER}" + ".lora_{}.weight", gain=1 / 8), {"ss_network_alpha": "2"}),
        save(factors(words=("down", "up"), gain=1 / 8), {"ss_network_alpha": "None"}),
        save(factors(), {"lora_adapter_metadata": '{"transformer.lora_alpha": 0.5, "use_rslora": true}'}),
        save(
            factors(LAYER + ".lora_{}.weight", ("down", "up")) | {f"{LAYER}.alpha": torch.tensor(2)},
            {"ss_network_alpha": "9"},
        ),
        save(factors(f"lycoris_{FLAT}" + ".lora_{}.weight", ("down", "up"), 1 / 8)),
        save(factors(f"lora_unet__orig_mod_{FLAT}" + ".lora_{}.weight", ("down", "up"), 1 / 8)),
        save(factors(f"_orig_mod.{LAYER}" + ".lora_{}.weight", gain=1 / 8)),
        save(
            factors(
                "transformer.transformer_blocks.0._orig_mod.attn.add_k_proj.lora_{}.mine.weight", gain=1 / 8
            )
        ),
        save(factors(f"transformer.{LAYER}" + ".lora.{}.weight", ("down", "up"), 1 / 8)),
        save(factors(f"module.{LAYER}" + ".lora_{}.weight", gain=1 / 8)),
        save(factors(f"pipe.dit.{LAYER}" + ".lora_{}.default.weight", gain=1 / 8)),
    ],
    ids=range(14),
)
def test_every_spelling_and_every_place_for_alpha_gives_the_same_update(tmp_path, content):
    (tmp_path / "it.safetensors").write_bytes(content)
    assert torch.equal(update(tmp_path), UP @ DOWN / 8)


@pytest.mark.parametrize("pattern", ["add_k_proj", f"^{LAYER}"])
def test_pefts_config_applies_to_its_own_adapter_and_not_to_the_neighbours(tmp_path, pattern):
    save_file(
        factors(f"base_model.model.{LAYER}" + ".lora_{}.weight"), tmp_path / "adapter_model.safetensors"
    )
    save_file(factors(), tmp_path / "it.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 64, "alpha_pattern": {pattern: 2}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert torch.equal(update(tmp_path, "adapter_model"), UP @ DOWN / 8)
    assert torch.equal(update(tmp_path), UP @ DOWN)


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("lokr_t2", "Tucker"),
        ("dora_scale", "DoRA"),
        ("lora_magnitude_vector.weight", "DoRA"),
        ("oft_blocks", "OFT"),
        ("diff_b", "whole weights or biases"),
        ("lora_B.bias", "whole weights or biases"),
    ],
)
def test_another_kind_of_adapter_is_refused_by_its_kind_from_the_header(tmp_path, key, kind):
    save_file(factors() | {f"{LAYER}.{key}": torch.ones(1)}, tmp_path / "it.safetensors")
    with pytest.raises(InputError, match=kind) as refusal:
        applied(tmp_path)
    assert (refusal.value.code, refusal.value.param) == ("invalid_lora", "input.loras[0].name")


def test_an_adapter_that_needs_other_base_weights_is_refused_by_its_kind(tmp_path):
    save_file(factors(), tmp_path / "it.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 16, "init_lora_weights": "pissa_niter_4"}')
    with pytest.raises(InputError, match="trained with PiSSA"):
        applied(tmp_path)


def test_a_file_that_was_cut_short_says_so(tmp_path):
    (tmp_path / "it.safetensors").write_bytes(save(factors())[:-1])
    with pytest.raises(InputError, match="The LoRA it cannot be used: it was cut short"):
        update(tmp_path)


def test_a_nan_is_blamed_on_its_adapter(tmp_path):
    save_file(factors(gain=float("nan")), tmp_path / "it.safetensors")
    with pytest.raises(InputError, match=r"The LoRA it cannot be used: .*lora_B\.weight holds a NaN"):
        update(tmp_path)


def test_links_are_followed_and_loops_and_macos_files_are_left_out(tmp_path):
    for folder in ("loras", "elsewhere"):
        (tmp_path / folder).mkdir()
        save_file(factors(), tmp_path / folder / "it.safetensors")
    (tmp_path / "loras/._it.safetensors").write_bytes(b"\0\5\x16\7")
    links = {"linked": "../elsewhere", "here": ".", "up": "..", "self.safetensors": "self.safetensors"}
    for name, target in (links | {"gone.safetensors": "nowhere", "linked/back": "../loras"}).items():
        (tmp_path / "loras" / name).symlink_to(target)
    assert names_for(store(tmp_path / "loras"), None) == ["it", "linked/it"]
    assert torch.equal(update(tmp_path / "loras", "linked/it"), UP @ DOWN)


def test_a_json_file_beside_a_lora_gives_the_inputs_that_the_caller_leaves_out(tmp_path):
    save_file(factors(), tmp_path / "it.safetensors")
    defaults = {"steps": 2, "sigmas": [1, 0.5], "true_cfg_scale": 1, "activation text": "another tool's"}
    (tmp_path / "it.json").write_text(json.dumps(defaults))

    def filled(**request):
        return {field: value for field, value in applied(tmp_path, **request).items() if field != "loras"}

    assert filled() == {"num_inference_steps": 2, "sigmas": [1, 0.5], "true_cfg_scale": 1}
    assert filled(num_inference_steps=2, true_cfg_scale=3) == filled() | {"true_cfg_scale": 3}
    assert filled(num_inference_steps=9) == {"num_inference_steps": 9, "true_cfg_scale": 1}
    assert filled(num_inference_steps="2")["sigmas"] == [1, 0.5]  # as a multipart form sends it
    for scale in (0, "0"):
        assert filled(loras=[{"name": "it", "scale": scale}]) == {}
    for own, asked in permutations([{"steps_computed": 2}, {"step_cache": 0.1}]):
        (tmp_path / "it.json").write_text(json.dumps(own))
        assert (filled(), filled(**asked)) == (own, asked)
    for content, message in {"{": "is not JSON", '{"steps": "few"}': "num_inference_steps"}.items():
        (tmp_path / "it.json").write_text(content)
        with pytest.raises(InputError, match=rf"it\.json beside it.*{message}"):
            filled()


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("Qwen-Image-Lightning-8steps-V1.1", 8),
        ("Qwen-Image-Edit-2511-Lightning-4steps-V1.0-bf16", 4),
        ("qwen_image_lightning_4steps", 4),
        ("lightning-storm", None),
        ("Lightning-4steps/ink", None),
    ],
)
def test_a_lightning_file_is_known_by_its_name(tmp_path, name, steps):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    save_file(factors(), tmp_path / f"{name}.safetensors")
    wanted = {"num_inference_steps": steps, "shift": 3, "true_cfg_scale": 1} if steps else {}
    assert applied(tmp_path, name) == {"loras": [{"name": name}], **wanted}
    (tmp_path / f"{name}.json").write_text('{"guidance_scale": 1.5}')
    overruled = wanted | {"num_inference_steps": 6, "true_cfg_scale": 1.5}
    assert applied(tmp_path, name, num_inference_steps=6) == {"loras": [{"name": name}], **overruled}


def test_a_private_lora_is_named_to_its_key_alone(tmp_path):
    (tmp_path / "private/key_1").mkdir(parents=True)
    for name in ("it", "private/key_1/brand"):
        save_file(factors(), tmp_path / f"{name}.safetensors")
    request = {"loras": [{"name": "private/key_1/brand"}]}
    assert names_for(store(tmp_path), "key_1") == ["it", "private/key_1/brand"]
    assert names_for(store(tmp_path), "key_") == ["it"]
    refuse_others_loras(request, "key_1")
    with pytest.raises(InputError, match="no such LoRA"):
        refuse_others_loras(request, "key_")
    with pytest.raises(InputError, match=r"There is it\.$"):
        applied(tmp_path, "brand")
