"""A part of a checkpoint gives the same tensors in whichever form it is stored."""

import hashlib
import re
import shutil

import gguf
import pytest
import torch
from diffusers import AutoencoderKLQwenImage, AutoencoderKLWan
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import save_file
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from harness.single_files import folder_tensors, wan_vae
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.weights import digests
from inkmill.pipeline.weights.components import open_component


def assert_reads(checkpoint, part, expected, **files):
    options = EngineOptions(**{name: str(path) for name, path in files.items()})
    source = Checkpoint.locate(str(checkpoint))
    weights = open_component(source, options, part, torch.device("cpu"), torch.float32)
    for name, tensor in expected.items():
        assert torch.equal(weights.take(name, *tensor.shape), tensor.float()), name
    weights.finish()


def write_gguf(path, tensors, matrices_as=None):
    writer = gguf.GGUFWriter(path, "any")
    for name, tensor in tensors.items():
        values = tensor.float().contiguous().numpy()
        if matrices_as and values.ndim == 2 and values.shape[1] % 32 == 0:
            writer.add_tensor(name, gguf.quantize(values, matrices_as), raw_dtype=matrices_as)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_cpp(tensors, deep_blocks=()):
    """The language model and the vision tower, named by the gguf package's own tables."""
    language_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 9)
    vision_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 30)
    merger = {
        "merger.norm": "merger.ln_q",
        "merger.linear_fc1": "merger.mlp.0",
        "merger.linear_fc2": "merger.mlp.2",
    }
    language, vision = {}, {}
    for name, tensor in tensors.items():
        layer, _, kind = name.replace("language_model.", "").replace("model.visual", "visual").rpartition(".")
        for long, short in merger.items():
            layer = layer.replace(long, short)
        if not layer.startswith("visual"):
            language[f"{language_names.get_name(layer)}.{kind}"] = tensor
        elif deep := re.search(r"merger_list\.(\d)(.*)", layer):
            block = f"model.visual.deepstack_merger_list.{deep_blocks[int(deep[1])]}{deep[2]}"
            vision[f"{vision_names.get_name(block)}.{kind}"] = tensor
        elif tensor.dim() == 5:
            vision |= {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
        elif layer.endswith("qkv") and not deep_blocks:
            for side, third in zip("qkv", tensor.chunk(3), strict=True):
                vision[f"{vision_names.get_name(layer.replace('qkv', side))}.{kind}"] = third
        else:
            vision[f"{vision_names.get_name(layer)}.{kind}"] = tensor
    return language, vision


def test_an_encoder_is_read_under_comfyuis_names_and_llama_cpps(checkpoint, tmp_path):
    tensors = folder_tensors(checkpoint / "text_encoder")
    save_file(
        {name.replace("language_model.", ""): each for name, each in tensors.items()}, tmp_path / "comfy"
    )
    assert_reads(checkpoint, "text_encoder", tensors, text_encoder=tmp_path / "comfy")
    language, vision = llama_cpp(tensors, deep_blocks=(8, 16))
    pair = f"{write_gguf(tmp_path / 'a.gguf', language)},{write_gguf(tmp_path / 'b.gguf', vision)}"
    assert_reads(checkpoint, "text_encoder", tensors, text_encoder=pair)


def test_qwen_2_5s_encoder_is_read_under_llama_cpps_names(checkpoint, tmp_path):
    small = {"hidden_size": 16, "intermediate_size": 24}
    text = small | {
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 9,
    }
    tower = small | {"depth": 2, "num_heads": 2, "out_hidden_size": 16}
    tensors = Qwen2_5_VLForConditionalGeneration(
        Qwen2_5_VLConfig(text_config=text, vision_config=tower)
    ).state_dict()
    language, vision = llama_cpp(tensors)
    pair = f"{write_gguf(tmp_path / 'a.gguf', language)},{write_gguf(tmp_path / 'b.gguf', vision)}"
    assert_reads(checkpoint, "text_encoder", tensors, text_encoder=pair)


def test_the_checkpoint_supplies_a_vision_tower_and_a_head_that_a_file_lacks(checkpoint, tmp_path):
    tensors = folder_tensors(checkpoint / "text_encoder")
    tensors |= {name: -tensor for name, tensor in tensors.items() if "language_model" in name}
    save_file({name: each for name, each in tensors.items() if "language_model" in name}, tmp_path / "file")
    assert_reads(checkpoint, "text_encoder", tensors, text_encoder=tmp_path / "file")


def test_an_autoencoder_is_read_under_wans_names(checkpoint, tmp_path):
    tensors = folder_tensors(checkpoint / "vae")
    save_file(wan_vae(tensors), tmp_path / "nested")
    assert "decoder.upsamples.0.upsamples.2.resample.1.weight" in wan_vae(tensors)
    assert_reads(checkpoint, "vae", tensors, vae=tmp_path / "nested")


def test_wan_2_1s_autoencoder_is_read_as_diffusers_converts_it(checkpoint, tmp_path):
    tensors = AutoencoderKLQwenImage(base_dim=4).state_dict()
    original = wan_vae(tensors, blocks_per_stage=3)
    converted = convert_wan_vae_to_diffusers(dict(original))
    assert converted.keys() == tensors.keys() == AutoencoderKLWan(base_dim=4).state_dict().keys()
    save_file(original, tmp_path / "flat")
    assert_reads(checkpoint, "vae", converted, vae=tmp_path / "flat")


def test_a_folders_only_weights_are_read_whatever_their_name(checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    next((copy / "vae").glob("*.safetensors")).rename(copy / "vae/my_finetune.safetensors")
    (copy / "vae/._my_finetune.safetensors").write_bytes(b"\0\5\x16\7")
    assert_reads(copy, "vae", folder_tensors(checkpoint / "vae"))
    shutil.copy(copy / "vae/my_finetune.safetensors", copy / "vae/other.safetensors")
    with pytest.raises(SetupError, match=r"several sets of weights: my_finetune\.safetensors, other"):
        assert_reads(copy, "vae", {})


def test_a_single_file_given_as_the_model_is_pointed_to_its_flag(tmp_path):
    (tmp_path / "my_finetune.safetensors").touch()
    with pytest.raises(SetupError, match="Give such a file to --transformer"):
        Checkpoint.locate(str(tmp_path / "my_finetune.safetensors"))
    with pytest.raises(SetupError, match=r"It holds my_finetune\.safetensors\. Give such a file"):
        Checkpoint.locate(str(tmp_path)).read("model_index.json", None)


def test_a_bad_file_for_the_last_part_is_refused_before_the_first_is_read(checkpoint, tmp_path):
    save_file({"a.weight_scale_2": torch.ones(1)}, tmp_path / "bad")
    with pytest.raises(SetupError, match="nvfp4"):
        assert_reads(checkpoint, "transformer", {}, vae=tmp_path / "bad")
    with pytest.raises(SetupError, match=r"--text-encoder is .*absent, which is neither a file"):
        assert_reads(checkpoint, "transformer", {}, text_encoder=tmp_path / "absent")


def test_a_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = EngineOptions(vae=str(tmp_path / "file"))
    for content in (b"first", b"the second"):
        (tmp_path / "file").write_bytes(content)
        assert digests.file_digests(options) == {"vae": hashlib.sha256(content).hexdigest()}
    digests._start_hashing.cache_clear()
    monkeypatch.delattr(hashlib, "file_digest")
    assert digests.file_digests(options) == {"vae": hashlib.sha256(b"the second").hexdigest()}
