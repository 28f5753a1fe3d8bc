import io
import json

import numpy as np
import pytest
import torch
from diffusers import QwenImage21Pipeline
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load, save

from harness.full_size import Bench, picture
from harness.small_checkpoint import difference, pixels
from inkmill.api.loras import open_loras
from inkmill.cli.checks.parity import Diffusers
from inkmill.infra.settings import Settings
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.errors import InputError

RANK, ALPHA = 4, 8.0
REQUEST = {"prompt": "a kite", "seed": 3, "resolution": 96, "exact_size": False, "num_inference_steps": 3}
REFERENCE = picture(0, 64, 64)


def random_factors(transformer):
    """For every linear layer. An MLP's two inputs share `down`, so that they can be written fused."""
    generator, factors = torch.Generator().manual_seed(0), {}
    for name, layer in transformer.named_modules():
        if isinstance(layer, torch.nn.Linear):
            down = torch.randn(RANK, layer.in_features, generator=generator) / layer.in_features**0.5
            factors[name] = down, torch.randn(layer.out_features, RANK, generator=generator) / 16
    for name in [name for name in factors if name.endswith("gate_layer")]:
        factors[name] = factors[name.replace("gate_layer", "proj")][0].clone(), factors[name][1]
    return factors


def spellings(factors):
    def file(pattern, words, layers, gain=1, **metadata):
        tensors = {}
        for name, (down, up) in layers.items():
            tensors |= {pattern.format(name, words[0]): down, pattern.format(name, words[1]): gain * up}
        return save(tensors, metadata)

    fused = {name: pair for name, pair in factors.items() if not name.endswith(("gate_layer", "mlp.proj"))}
    for name, (down, gate) in factors.items():
        if name.endswith("gate_layer"):
            up = factors[name.replace("gate_layer", "proj")][1]
            fused[name.replace("gate_layer", "gate_up")] = down, torch.cat([gate, up])
    flat = {name.replace(".", "_"): pair for name, pair in factors.items()}
    kohya = load(file("lora_unet_{}.lora_{}.weight", ("down", "up"), flat))
    settings = {
        "transformer.r": RANK,
        "transformer.lora_alpha": ALPHA,
        "transformer.target_modules": list(factors),
    }
    return {
        "peft": file(
            "transformer.{}.lora_{}.weight", "AB", factors, lora_adapter_metadata=json.dumps(settings)
        ),
        "diffsynth": file("{}.lora_{}.default.weight", "AB", factors, ALPHA / RANK),
        "styles/comfy": file("diffusion_model.{}.lora_{}.weight", "AB", fused, ALPHA / RANK),
        "kohya": save(kohya | {f"lora_unet_{name}.alpha": torch.tensor(ALPHA) for name in flat}),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("loras")
    (folder / "styles").mkdir()
    factors = random_factors(QwenImage21Pipeline.from_pretrained(checkpoint).transformer)
    for name, data in spellings(factors).items():
        (folder / f"{name}.safetensors").write_bytes(data)
    torch.save({}, folder / "pickled.pt")
    return folder


@pytest.fixture
def adapted(checkpoint, folder):
    return Bench(checkpoint, open_loras(Settings(loras=str(folder))), device="cpu")


def test_one_adapter_in_four_spellings_draws_what_diffusers_draws_with_it(adapted, checkpoint, folder):
    reference, file = Diffusers(adapted.model, None, "cpu", "fp32"), io.BytesIO()
    reference.pipeline.load_lora_weights(folder, weight_name="peft.safetensors", adapter_name="ours")
    reference.pipeline.set_adapters("ours", 0.75)
    reference.draw(REQUEST | {"images": [REFERENCE]}).save(file, "png")
    names = adapted.model.features()["loras"]
    assert names == ["diffsynth", "kohya", "peft", "styles/comfy"]
    for name in names:
        ours = adapted.draw([REFERENCE], **REQUEST, loras=[{"name": name, "scale": 0.75}])
        assert difference(ours, file.getvalue()) < 0.05
    assert difference(adapted.draw([REFERENCE], **REQUEST), file.getvalue()) > 5


def test_jobs_with_different_adapters_share_a_batch_and_a_cache_and_keep_their_bytes(adapted, bench):
    choices = [
        [{"name": "peft"}],
        [],
        [{"name": "peft", "scale": -0.5}],
        [{"name": "kohya"}, {"name": "peft"}],
    ]
    alone = [adapted.draw([REFERENCE], loras=loras, owner=str(index)) for index, loras in enumerate(choices)]
    assert len(set(alone)) == 4
    assert adapted.finish(*(adapted.start([REFERENCE], loras=loras) for loras in choices)) == alone
    assert alone[1] == bench.draw([REFERENCE])
    assert difference(alone[3], adapted.draw([REFERENCE], loras=[{"name": "peft", "scale": 2}])) < 0.05


A, B = "img_in.lora_A.weight", "img_in.lora_B.weight"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            save({"transformer_blocks.9.attn.to_q.lora_A.weight": torch.ones(1)}),
            "blocks.9.* matches no layer",
        ),
        (
            save({"text_encoder.layers.0.q_proj.lora_A.weight": torch.ones(1)}),
            "an adapter of the text encoder",
        ),
        (save({"img_in.dora_scale": torch.ones(1)}), "a DoRA adapter"),
        (save({A: torch.ones(2, 8)}), "only one of its two"),
        (save({A: torch.ones(2, 9), B: torch.ones(64, 2)}), r"\[2, 9\].* needs \(\[2, 8\]"),
        (save({A: torch.ones(()), B: torch.ones(())}), "has factors of shapes"),
        (b"not safetensors at all", "cannot be used"),
    ],
    ids=["no such block", "the encoder", "DoRA", "half", "misshapen", "scalars", "not safetensors"],
)
def test_a_file_that_does_not_fit_is_an_error_that_says_why(checkpoint, tmp_path, content, message):
    (tmp_path / "bad.safetensors").write_bytes(content)
    bench = Bench(checkpoint, open_loras(Settings(loras=str(tmp_path))), device="cpu")
    with pytest.raises(InputError, match=message):
        bench.task(loras=[{"name": "bad"}])


@pytest.mark.parametrize("name", ["kohia", "pickled", "../loras0/kohya", "/kohya"])
def test_a_name_that_is_not_on_the_shelf_is_refused_with_those_that_are(adapted, name):
    with pytest.raises(InputError, match=r"no such LoRA\. There is .*kohya"):
        adapted.task(loras=[{"name": name}])


def train_blue_for_red(folder):
    """Teach the miniature to answer "red" as it answers "blue"."""
    torch.manual_seed(0)
    pipeline = QwenImage21Pipeline.from_pretrained(Checkpoint.locate("sandbox").folder, dtype=torch.float32)
    model, calls = pipeline.transformer, []
    with model.register_forward_hook(
        lambda _, __, given, out: calls.append((given, out[0])), with_kwargs=True
    ):
        pipeline(
            "a blue circle on a white background",
            num_inference_steps=4,
            width=128,
            height=128,
            use_kv_cache=False,
        )
    with torch.no_grad():
        red = pipeline.encode_prompt("a red circle on a white background")[0]
    model.add_adapter(LoraConfig(r=4, lora_alpha=8, target_modules=["txt_in.out_layer", "to_k", "to_v"]))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 5e-3)
    for step in range(40):
        given, wanted = calls[step % 2]
        got = model(**given | {"encoder_hidden_states": red})[0]
        (got - wanted)[:, -64:].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    pipeline.save_lora_weights(
        folder,
        get_peft_model_state_dict(model),
        weight_name="blue.safetensors",
        transformer_lora_adapter_metadata=model.peft_config["default"].to_dict(),
    )


def test_an_adapter_trained_on_the_miniature_has_its_effect_through_the_service_from_s3(
    cluster, s3, tmp_path
):
    train_blue_for_red(tmp_path)
    cluster.use_s3(s3)
    cluster.settings["loras"] = f"s3://{s3.bucket}/loras"
    cluster.start_api()
    cluster.start_worker()
    s3.client.put_object(
        Bucket=s3.bucket, Key="loras/blue.safetensors", Body=(tmp_path / "blue.safetensors").read_bytes()
    )

    def centre(**fields):
        job = cluster.finish(cluster.submit(width=128, height=128, num_inference_steps=8, seed=5, **fields))
        return pixels(cluster.download(job))[60:68, 60:68, :3].mean(axis=(0, 1))

    assert np.argmax(centre()) == 0
    red, _, blue = centre(loras=[{"name": "blue"}])
    assert blue > red + 80
    assert cluster.post(loras=[{"name": "green"}]).json()["error"]["param"] == "input.loras[0].name"
