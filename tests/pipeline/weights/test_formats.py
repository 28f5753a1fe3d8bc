"""Each format of single file, against an outside reader of it."""

import json
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

from harness.overlays import overlay
from harness.single_files import ROTATED, comfy_transformer, quantized
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.weights import reader
from inkmill.pipeline.weights.files import index_files
from inkmill.pipeline.weights.quantized import GGUF_BLOCKS
from inkmill.pipeline.weights.stored import StoredWeights

MLP = "transformer_blocks.0.img_mlp"
HALVES = (f"{MLP}.gate_layer.weight", f"{MLP}.proj.weight")
FUSED = f"model.diffusion_model.{MLP}.gate_up"
ROWS, COLUMNS = 24, 512


@pytest.fixture(scope="module")
def kitchen():
    """ComfyUI's own quantizers, from the wheel that has no GPU code."""
    sys.path.append(str(overlay("comfy-kitchen", "--platform=any", "comfy-kitchen==0.2.44")))
    from comfy_kitchen.backends.eager import quantization

    return quantization


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-1, 1, ROWS)[:, None]  # so that a row with another's scale shows
    return comfy_transformer(
        {name: torch.randn(ROWS, COLUMNS, generator=generator) * sizes for name in HALVES}
    )


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK_BYTES", 5000)
    monkeypatch.setattr(reader, "_GGUF_CHUNK_VALUES", 1280)


def opened(path):
    return StoredWeights(
        path, torch.device("cpu"), torch.float32, tensors=index_files("transformer", (path,))
    )


def read_halves(path):
    weights = opened(path)
    fused = torch.cat([weights.take(name, ROWS, COLUMNS) for name in HALVES])
    weights.finish()
    return fused


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_fused_matrix_is_split_and_comfyuis_markers_are_ignored(tensors, tmp_path, dtype):
    stored = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    marker = {"model.diffusion_model.transformer_blocks.0.attn.comfy_attention.config": torch.ones(9).byte()}
    save_file(stored | marker | {"vae.conv1.bias": torch.ones(1)}, tmp_path / "file")
    assert torch.equal(read_halves(tmp_path / "file"), stored[f"{FUSED}.weight"].float())


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("age", ["declared", "scaled_fp8", "unscaled"])
def test_fp8_is_read_as_comfyui_reads_it(kitchen, tensors, tmp_path, kind, age):
    scale = torch.tensor(1.0 if age == "unscaled" else 0.13)
    values = kitchen.quantize_per_tensor_fp8(tensors[f"{FUSED}.weight"], scale, getattr(torch, kind))
    stored = {
        "declared": quantized(tensors, {"format": kind}, lambda _: (values, scale))
        | {f"{FUSED}.input_scale": torch.tensor(7.0)},
        "scaled_fp8": quantized(tensors, None, lambda _: (values, scale), "scale_weight")
        | {"model.diffusion_model.scaled_fp8": torch.empty(0)},
        "unscaled": quantized(tensors, None, lambda _: (values, None)),
    }
    save_file(stored[age], tmp_path / "file")
    expected = kitchen.dequantize_per_tensor_fp8(values, scale, torch.float32)
    assert torch.equal(read_halves(tmp_path / "file"), expected)


@pytest.mark.parametrize("group", [64, 256])
@pytest.mark.parametrize("place", ["tensor", "params", "header"])
def test_rotated_int8_is_read_as_comfyui_reads_it(kitchen, tensors, tmp_path, group, place):
    values, scales = kitchen.quantize_int8_convrot_weight(tensors[f"{FUSED}.weight"], group)
    record = ROTATED | {"convrot_groupsize": group}
    header = {"_quantization_metadata": json.dumps({"layers": {f"{MLP}.gate_up": record}})}
    beside = {"tensor": record, "params": {"format": record["format"], "params": record}, "header": None}
    stored = quantized(tensors, beside[place], lambda _: (values, scales))
    save_file(stored, tmp_path / "file", header if place == "header" else None)
    expected = kitchen.dequantize_int8_convrot_weight(values, scales, group)
    torch.testing.assert_close(read_halves(tmp_path / "file"), expected)

    weights = opened(tmp_path / "file")
    as_stored = weights.take_rotated(HALVES[1], ROWS, COLUMNS)
    if group == 256:
        assert torch.equal(as_stored[0], values[ROWS:])
        assert torch.equal(as_stored[1], scales[ROWS:, 0])
    else:
        assert as_stored is None
        torch.testing.assert_close(weights.take(HALVES[1], ROWS, COLUMNS), expected[ROWS:])


def test_int8_with_one_scale_and_no_rotation_is_read_as_comfyui_reads_it(kitchen, tensors, tmp_path):
    stored = quantized(tensors, {"format": "int8_tensorwise"}, kitchen.quantize_int8_tensorwise)
    save_file(stored, tmp_path / "file")
    expected = kitchen.dequantize_int8_simple(stored[f"{FUSED}.weight"], stored[f"{FUSED}.weight_scale"])
    assert torch.equal(read_halves(tmp_path / "file"), expected)
    assert opened(tmp_path / "file").take_rotated(HALVES[0], ROWS, COLUMNS) is None


@pytest.mark.parametrize("name", [*GGUF_BLOCKS, "BF16"])
def test_gguf_is_read_as_its_own_package_reads_it(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    # The package cannot write every kind. These bytes are valid blocks of any, with finite scales.
    size = gguf.quant_shape_to_byte_shape((2 * ROWS, COLUMNS), kind)
    blocks = np.random.default_rng(0).integers(0, 64, size, dtype=np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "file", "qwen_image")
    writer.add_tensor(f"{MLP}.gate_up.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert np.array_equal(read_halves(tmp_path / "file"), gguf.dequantize(blocks, kind))


def declared(record, dtype=torch.uint8):
    layer = {f"{MLP}.out.weight": torch.ones(4, 8)}
    return save(quantized(layer, record, lambda matrix: (matrix.to(dtype), torch.ones(4, 1))))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (declared({"format": "nvfp4"}), "quantized as nvfp4"),
        (declared({"format": "mxfp8"}, torch.float8_e4m3fn), "quantized as mxfp8"),
        (declared({"format": "asym_w4a8_int8"}, torch.int8), "quantized as asym_w4a8_int8"),
        (declared(None, torch.int8), "does not say how it was scaled and rotated"),
        (declared(ROTATED, torch.int8), "groups of 256"),
        (declared(["what"]), "does not say how it is quantized"),
        (save({"a._weight_qdata": torch.ones(1)}), "torchao"),
        (save({"a.weight.quant_state.bitsandbytes__nf4": torch.ones(1)}), "bitsandbytes"),
        (save({"a.weight": torch.ones(2, 2).int()}), "stored as I32"),
        (save({"a.weight": torch.ones(99)})[:-8], "cut short"),
        (b"GGUF\x03\0\0\0\x09", "GGUF file that is damaged"),
        (b"PK\x03\x04" + bytes(60), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "does not begin as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_format_is_refused_by_name_from_its_header(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        index_files("transformer", (tmp_path / "file",))


def test_reading_ahead_keeps_within_its_allowance_in_any_order(tmp_path):
    stored = {f"layer.{index}": torch.full((250,), float(index)) for index in range(60)}
    save_file(stored, tmp_path / "file")
    extents = {name: each.parts[0] for name, each in index_files("other", (tmp_path / "file",)).items()}
    ahead = reader.Reader(list(extents.values()), torch.device("cpu"), ahead_bytes=8000)
    assert len(ahead._started) == 4
    for name in np.random.default_rng(0).permutation(list(stored)):
        assert torch.equal(ahead.read(extents[name]), stored[name])
        assert sum(tensor.nbytes for tensor, _ in ahead._started.values()) <= 8000
    ahead.close()
