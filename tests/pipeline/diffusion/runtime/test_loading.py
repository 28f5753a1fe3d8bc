import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.full_size import Bench
from harness.random_checkpoint import Shape, write_configuration
from harness.small_checkpoint import difference
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.device.gpus import Gpu
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Limits
from inkmill.pipeline.kernels.select import check_modes, usable_kernels


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


def rewrite(folder, name, change):
    (path,) = (path for path in folder.glob("*.safetensors") if name in load_file(path))
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("component", "name"),
    [
        ("transformer", "transformer_blocks.1.attn.to_k.weight"),
        ("text_encoder", "model.visual.blocks.1.attn.proj.weight"),
        ("vae", "decoder.up_blocks.0.upsampler.time_conv.weight"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen", "quantized"])
def test_a_wrong_tensor_is_named(copy, component, name, fault):
    change, message = {
        "missing": (lambda tensors: tensors.pop(name), f"{name} is missing"),
        "extra": (lambda tensors: tensors.update({f"{name}2": torch.ones(1)}), f"no place for: {name}2"),
        "misshapen": (lambda tensors: tensors.update({name: torch.ones(3, 5)}), rf"{name} .* shape \[3, 5\]"),
        "quantized": (
            lambda tensors: tensors.update({name: tensors[name].char()}),
            f"{name} .* stored as I8",
        ),
    }[fault]
    rewrite(copy / component, name, change)
    with pytest.raises(SetupError, match=message):
        Bench(copy, device="cpu")


def test_a_pickle_is_never_read(copy):
    (weights,) = (copy / "vae").glob("*.safetensors")
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    with pytest.raises(SetupError, match=r"vae has no \.safetensors"):
        Bench(copy, device="cpu")


def test_a_shard_that_was_cut_short_is_named(copy):
    shard = sorted((copy / "transformer").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(SetupError, match="00002-of-00002.safetensors cannot be read"):  # noqa: RUF043
        Bench(copy, device="cpu")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("transformer/config.json", "causal_condition", False),
        ("scheduler/scheduler_config.json", "stochastic_sampling", True),
        ("vae/config.json", "z_dim", 9),
        ("model_index.json", "_class_name", "FluxPipeline"),
    ],
)
def test_a_configuration_that_we_cannot_follow_is_refused_by_its_key(copy, file, key, value):
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | {key: value}))
    with pytest.raises(SetupError, match=key):
        open_model(str(copy), None, Limits())


def test_a_tokenizer_kept_as_vocab_and_merges_gives_the_same_picture(bench, copy):
    folder = copy / "processor"
    definition = json.loads((folder / "tokenizer.json").read_text())
    (folder / "vocab.json").write_text(json.dumps(definition["model"]["vocab"]))
    (folder / "merges.txt").write_text(
        "\n".join(["#version: 0.2", *map(" ".join, definition["model"]["merges"])])
    )
    added = {token.pop("id"): token for token in definition["added_tokens"]}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").unlink()
    assert Bench(copy, device="cpu").draw() == bench.draw()


def test_bf16_on_a_cpu_draws_nearly_what_diffusers_does(checkpoint):
    import io

    from inkmill.cli.checks.parity import Diffusers

    request, file = {"prompt": "kite", "seed": 3, "resolution": 64, "num_inference_steps": 3}, io.BytesIO()
    Diffusers(open_model(str(checkpoint), None, Limits()), None, "cpu", "bf16").draw(request).save(
        file, "png"
    )
    assert difference(Bench(checkpoint, device="cpu", precision="bf16").draw(**request), file.getvalue()) < 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "--precision: fp8 needs a GPU .* this is a CPU"),
        ({"encoder_precision": "bf16"}, "cannot be mixed"),
        ({"offload": True}, "this is a CPU"),
        ({"kernels": "hopper"}, "allow plain"),
        ({"keep_bf16": ("img_mlp",)}, "matches no layer"),
        ({"device": "cuda:99"}, "this machine has only cpu"),
    ],
)
def test_a_mode_that_cannot_run_is_refused_and_never_replaced(checkpoint, options, message):
    with pytest.raises(SetupError, match=message):
        Bench(checkpoint, **{"device": "cpu"} | options)


def test_each_card_gets_what_it_can_run():
    def best(capability):
        return usable_kernels(128, 4096, torch.bfloat16, capability)[0]

    assert [best(card) for card in [(8, 0), (8, 9), (9, 0), (10, 0), None]] == [
        "fused",
        "fused",
        "hopper",
        "fused",
        "plain",
    ]
    check_modes(EngineOptions(), "fp8", "bf16", "L40S", (8, 9))
    check_modes(EngineOptions(), "int8", "int8", "A100", (8, 0))
    with pytest.raises(SetupError, match=r"fp8 needs .* 8\.9 .* the A100 has 8\.0"):
        check_modes(EngineOptions(), "bf16", "fp8", "A100", (8, 0))
    with pytest.raises(SetupError, match=r"bf16 needs .* 8\.0 .* the T4 has 7\.5"):
        check_modes(EngineOptions(), "bf16", "bf16", "T4", (7, 5))


def test_a_small_gpu_is_told_the_ways_out_and_each_of_them_is_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr("inkmill.pipeline.device.gpus.gpus", lambda: [Gpu("RTX 4090", int(23.5 * 2**30))])
    model = open_model(str(write_configuration(tmp_path, Shape())), None, Limits())
    with pytest.raises(SetupError, match=r"3\d\.\d GiB .* RTX 4090 has 23\.5 GiB.*--offload.*int8.*sandbox"):
        model.check_device(EngineOptions())
    model.check_device(EngineOptions(offload=True))
    model.check_device(EngineOptions(precision="fp8", encoder_precision="fp8"))
    open_model("sandbox", None, Limits()).check_device(EngineOptions())
