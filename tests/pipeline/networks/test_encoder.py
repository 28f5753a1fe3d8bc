"""The encoder's modes against transformers: on the GPU where there is one, with its graphs."""

import json
import shutil

import pytest
import torch
from transformers import Qwen3VLConfig, Qwen3VLModel

from benchmarks.accuracy import error
from harness.full_size import Bench, picture
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.families.qwen_image_21.config import LanguageConfig
from inkmill.pipeline.kernels.formats import Fp8Choice
from inkmill.pipeline.kernels.fused import FusedKernels
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.networks.qwen_vl.encoder import Encoder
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
def read_in_stretches(checkpoint, **modes):
    folder = checkpoint / "text_encoder"
    config = Qwen3VLConfig.from_pretrained(folder)
    text = LanguageConfig.model_validate(config.text_config.to_dict())
    kernels = KERNELS(DTYPE, text.head_dim, text.rms_norm_eps, text.shared_heads)
    encoder = Encoder(config, StoredWeights(folder, DEVICE, DTYPE), DEVICE, kernels, **modes)
    encoder.record_graphs()
    states, readings = [], []
    for ids in (IDS[:20], IDS[20:21], IDS[21:280], IDS[280:]):
        state, reading = encoder.read(ids, None, readings)
        states.append(state), readings.append(reading)
    return torch.cat(states).float().cpu()


def test_stretches_read_as_one_text_and_offloading_changes_no_bit(checkpoint, wanted):
    resident = read_in_stretches(checkpoint)
    assert error(resident, wanted) < ROUNDING
    assert torch.equal(read_in_stretches(checkpoint, offload=True), resident)


def test_fp8_stays_close_and_leaves_the_layers_that_it_is_told_to(checkpoint, wanted):
    whole, attention, nothing = (
        error(read_in_stretches(checkpoint, fp8=Fp8Choice(keep)), wanted)
        for keep in ([], ["mlp"], ["language_model"])
    )
    assert nothing < ROUNDING < attention < whole < 0.3


def test_no_length_has_a_stride_of_its_own_to_compile_for(checkpoint, monkeypatch):
    strides = set()
    monkeypatch.setattr(KERNELS, "accumulate", lambda _, *given: strides.add(given[3].stride()))
    read_in_stretches(checkpoint)
    assert len(strides) == 1


def test_a_missing_key_means_what_it_does_to_transformers():
    theirs = Qwen3VLConfig().text_config
    assert dict(LanguageConfig()) == {name: getattr(theirs, name) for name in LanguageConfig.model_fields}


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
