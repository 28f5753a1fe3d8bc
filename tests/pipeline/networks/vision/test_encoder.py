"""The encoder's modes against transformers: on the GPU where there is one, with its graphs."""

import json
import shutil

import pytest
import torch
from transformers import Qwen2_5_VLConfig, Qwen3VLConfig, Qwen3VLModel

from harness.full_size import Bench, picture
from harness.small_checkpoint import error
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.kernels.formats import Format, KeptLayers
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.kernels.triton.kernels import FusedKernels
from inkmill.pipeline.networks.matrices import MatrixLoader
from inkmill.pipeline.networks.vision.config import (
    ImageProcessor,
    Qwen3Config,
    Qwen3LanguageConfig,
    Qwen3Tower,
    Qwen25LanguageConfig,
    Qwen25Tower,
)
from inkmill.pipeline.networks.vision.encoder import Encoder
from inkmill.pipeline.weights.stored import StoredWeights

GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if GPU else (torch.device("cpu"), torch.float32)
KERNELS, ROUNDING = (FusedKernels, 0.03) if GPU else (PlainKernels, 1e-5)
IDS = torch.randint(200, (300,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def wanted(checkpoint):
    model = Qwen3VLModel.from_pretrained(checkpoint / "text_encoder", dtype=torch.float32).language_model
    model.norm = torch.nn.Identity()
    return model(torch.tensor([IDS])).last_hidden_state[0].detach()


@torch.inference_mode()
def read_in_stretches(checkpoint, form=Format.FULL, keep=(), offload=False):
    folder = checkpoint / "text_encoder"
    config = Qwen3Config.model_validate_json((folder / "config.json").read_text())
    text = config.text_config
    kernels = KERNELS(DTYPE, text.head_dim, text.rms_norm_eps, text.shared_heads)
    loader = MatrixLoader(StoredWeights(folder, DEVICE, DTYPE), DEVICE, kernels, form, KeptLayers(keep))
    encoder = Encoder(config, ImageProcessor(), loader, offload)
    encoder.record_graphs()
    states, readings = [], []
    for ids in (IDS[:20], IDS[20:21], IDS[21:280], IDS[280:]):
        state, reading = encoder.read([ids], readings)
        states.append(state), readings.append(reading)
    return torch.cat(states).float().cpu()


def test_stretches_read_as_one_text_and_offloading_changes_no_bit(checkpoint, wanted):
    resident = read_in_stretches(checkpoint)
    assert error(resident, wanted) < ROUNDING
    assert torch.equal(read_in_stretches(checkpoint, offload=True), resident)


def test_fp8_stays_close_and_leaves_the_layers_that_it_is_told_to(checkpoint, wanted):
    whole, attention, nothing = (
        error(read_in_stretches(checkpoint, Format.FP8, keep), wanted)
        for keep in ([], ["mlp"], ["language_model"])
    )
    assert nothing < ROUNDING < attention < whole < 0.3


def test_int8_is_closer_than_fp8(checkpoint, wanted):
    int8, fp8 = (error(read_in_stretches(checkpoint, form), wanted) for form in (Format.INT8, Format.FP8))
    assert 1e-3 < int8 < 0.6 * fp8


def test_no_length_has_a_stride_of_its_own_to_compile_for(checkpoint, monkeypatch):
    strides = set()
    monkeypatch.setattr(KERNELS, "accumulate", lambda _, *given: strides.add(given[3].stride()))
    read_in_stretches(checkpoint)
    assert len(strides) == 1


def test_a_missing_key_means_what_it_does_to_transformers():
    assert Qwen3LanguageConfig() == Qwen3LanguageConfig.model_validate(Qwen3VLConfig().text_config.to_dict())
    assert Qwen3Tower() == Qwen3Tower.model_validate(Qwen3VLConfig().vision_config.to_dict())
    assert Qwen25Tower() == Qwen25Tower.model_validate(Qwen2_5_VLConfig().vision_config.to_dict())
    theirs = Qwen2_5_VLConfig().text_config.to_dict()
    sizes = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    assert Qwen25LanguageConfig(**{name: theirs[name] for name in sizes}) == Qwen25LanguageConfig(**theirs)


@pytest.mark.parametrize("change", [{"attention_bias": True}, {"hidden_act": "gelu"}])
def test_an_encoder_of_another_design_is_refused(checkpoint, tmp_path, change):
    path = shutil.copytree(checkpoint, tmp_path / "copy") / "text_encoder/config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"text_config": config["text_config"] | change}))
    with pytest.raises(SetupError, match=next(iter(change))):
        Bench(tmp_path / "copy", device="cpu")


@pytest.mark.skipif(not GPU, reason="graphs need a GPU")
def test_graphs_give_the_bytes_of_plain_launches(monkeypatch):
    bench = Bench("sandbox")
    jobs = [{"prompt": "a red star"}, {"prompt": "make it blue", "files": [picture(0, 64, 64)]}]
    replayed = [bench.draw(**job) for job in jobs]
    monkeypatch.setattr(Graphs, "covers", lambda *_: False)
    assert [bench.draw(**job, owner="another") for job in jobs] == replayed
