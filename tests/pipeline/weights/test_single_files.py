"""Single files, LoRAs of every spelling and their digests, in engines and through a running service."""

import hashlib
import json
import shutil

import gguf
import pytest
import torch
from safetensors.torch import save_file

from harness import random_qwen_image
from harness.cluster import Cluster
from harness.full_size import Bench, picture
from harness.single_files import ROTATED, comfy_transformer, folder_tensors, quantized, rotated_int8, wan_vae
from harness.small_checkpoint import difference, make_checkpoint, small_shape
from harness.waiting import until
from inkmill.pipeline.checkpoint import Checkpoint
from tests.pipeline.weights.test_components import llama_cpp, write_gguf

SANDBOX = Checkpoint.locate("sandbox").folder
LAYER = "transformer_blocks.2.attn.to_v"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def as_fp8(matrix):
    scale = matrix.float().abs().max() / 448
    return (matrix / scale).to(torch.float8_e4m3fn), scale


def test_an_edit_model_draws_the_same_from_three_single_files_with_no_weights_of_its_own(tmp_path):
    folder = random_qwen_image.make_checkpoint(tmp_path / "edit", edits=True)
    expected = Bench(folder, device="cpu").draw([picture(0, 64, 64)])
    save_file(comfy_transformer(folder_tensors(folder / "transformer")), tmp_path / "transformer")
    save_file(wan_vae(folder_tensors(folder / "vae"), blocks_per_stage=2), tmp_path / "vae")
    halves = zip("ab", llama_cpp(folder_tensors(folder / "text_encoder")), strict=True)
    encoder = ",".join(str(write_gguf(tmp_path / name, half)) for name, half in halves)
    for path in folder.rglob("*.safetensors*"):
        path.unlink()
    files = {part: str(tmp_path / part) for part in ("transformer", "vae")}
    assert Bench(folder, device="cpu", text_encoder=encoder, **files).draw([picture(0, 64, 64)]) == expected


def test_rotated_int8_runs_as_it_is_stored_under_precision_int8_and_is_expanded_otherwise(tmp_path):
    shape = small_shape(transformer={"num_layers": 1, "num_attention_heads": 16})
    folder = make_checkpoint(tmp_path / "wide", shape)

    def coarse(matrix):
        """Quantizing it anew would use the whole range of int8 again."""
        values, scales = rotated_int8(matrix)
        return (values / 2).round().char(), 2 * scales

    stored = quantized(comfy_transformer(folder_tensors(folder / "transformer")), ROTATED, coarse)
    save_file(stored, tmp_path / "file")
    as_stored = Bench(folder, device="cpu", precision="int8", transformer=str(tmp_path / "file"))
    [layer] = as_stored.engine.denoiser.transformer.blocks.layers
    assert torch.equal(
        layer.up[0].data, stored["model.diffusion_model.transformer_blocks.0.img_mlp.gate_up.weight"]
    )
    exact = Bench(folder, device="cpu", precision="bf16").draw()
    expanded = Bench(folder, device="cpu", precision="bf16", transformer=str(tmp_path / "file")).draw()
    # This checkpoint magnifies rounding, so the measure is a file whose rotation is not undone.
    save_file(
        quantized(
            comfy_transformer(folder_tensors(folder / "transformer")), {"format": "int8_tensorwise"}, coarse
        ),
        tmp_path / "wrong",
    )
    wrong = difference(Bench(folder, device="cpu", transformer=str(tmp_path / "wrong")).draw(), exact)
    for drawn in (expanded, as_stored.draw()):
        assert 0 < difference(drawn, exact) < wrong / 4


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    (folder / "loras").mkdir()
    with Cluster(folder, loras=folder / "loras") as cluster:
        cluster.start_api()
        cluster.start_worker()
        yield cluster


@pytest.mark.parametrize("kind", ["fp8", "int8", "gguf"])
def test_a_worker_draws_from_a_quantized_file_and_the_job_has_its_digest(front, tmp_path, kind):
    tensors = comfy_transformer(folder_tensors(SANDBOX / "transformer"))
    path = tmp_path / "file"
    if kind == "gguf":
        write_gguf(path, tensors, gguf.GGMLQuantizationType.Q8_0)
    else:
        record, quantize = {"fp8": ({"format": "float8_e4m3fn"}, as_fp8), "int8": (ROTATED, rotated_int8)}[
            kind
        ]
        save_file(quantized(tensors, record, quantize), path)
    save_file(wan_vae(folder_tensors(SANDBOX / "vae")), tmp_path / "vae")
    worker = front.start_worker(model_name=kind, transformer=path, vae=tmp_path / "vae")
    until(lambda: front.post(model=kind).is_success)
    job = front.finish(front.submit(model=kind, seed=1))
    worker.kill()
    assert job["run"]["files"] == {"transformer": sha256(path), "vae": sha256(tmp_path / "vae")}
    assert 0 < difference(front.download(job), front.download(front.finish(front.submit(seed=1)))) < 3


def test_a_worker_takes_an_encoders_file_and_a_folders_weights_of_any_name(front, tmp_path):
    folder = shutil.copytree(SANDBOX, tmp_path / "tuned")
    encoder = (folder / "text_encoder/model.safetensors").rename(tmp_path / "encoder.safetensors")
    [weights] = folder.glob("transformer/*.safetensors")
    weights.rename(weights.with_name("my_finetune.safetensors"))
    worker = front.start_worker(model=folder, text_encoder=encoder)
    until(lambda: front.post(model="tuned").is_success)
    job = front.finish(front.submit(model="tuned", seed=1))
    worker.kill()
    assert job["run"]["files"] == {"text_encoder": sha256(encoder)}
    assert difference(front.download(job), front.download(front.finish(front.submit(seed=1)))) == 0


def test_a_worker_refuses_another_format_by_name_and_does_not_ask_for_a_restart(front, tmp_path):
    save_file({"a.weight_scale_2": torch.ones(1)}, tmp_path / "file")
    worker = front.run("worker", transformer=tmp_path / "file")
    assert (worker.wait(), "quantized as nvfp4" in worker.log) == (2, True)


def test_loras_as_people_have_them_draw_alike_or_are_refused_at_the_post(front, tmp_path):
    loras = front.settings["loras"]
    generator = torch.Generator().manual_seed(0)
    down, up = torch.randn(16, 256, generator=generator) / 4, torch.randn(256, 16, generator=generator)

    def write(path, prefix="", gain=1, metadata=None):
        path.parent.mkdir(exist_ok=True)
        save_file(
            {f"{prefix}{LAYER}.lora_A.weight": down, f"{prefix}{LAYER}.lora_B.weight": up * gain},
            path,
            metadata,
        )

    write(loras / "right.safetensors", gain=1 / 8)
    write(loras / "header.safetensors", metadata={"alpha": "2"})
    write(loras / "compiled.safetensors", "_orig_mod.", 1 / 8)
    write(tmp_path / "adapter_model.safetensors", "base_model.model.")
    (tmp_path / "adapter_config.json").write_text('{"r": 16, "lora_alpha": 2}')
    (loras / "linked").symlink_to(tmp_path)
    (loras / "loop.safetensors").symlink_to("loop.safetensors")
    write(loras / "nan.safetensors", gain=float("nan"))
    shutil.copy(loras / "right.safetensors", loras / "quick.safetensors")
    (loras / "quick.json").write_text(json.dumps({"sigmas": [1, 0.6, 0.3], "terminal_shift": False}))
    lycoris = "lycoris_" + LAYER.replace(".", "_")
    factors = {f"{lycoris}.lora_down.weight": down, f"{lycoris}.lora_up.weight": up}
    save_file(factors | {f"{lycoris}.alpha": torch.tensor(2)}, loras / "lycoris.safetensors")
    save_file(factors | {f"{lycoris}.dora_scale": torch.ones(256, 1)}, loras / "dora.safetensors")
    (loras / "._right.safetensors").write_bytes(b"\0\5\x16\7")
    save_file({f"{LAYER}.lokr_w1": torch.ones(16, 16)}, loras / "lokr.safetensors")
    refusal = until(lambda: "lokr_w2" in (reply := front.post(loras=[{"name": "lokr"}])).text and reply)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "invalid_lora")
    assert "it is a DoRA adapter" in front.post(loras=[{"name": "dora"}]).json()["error"]["message"]
    assert front.post(loras=[{"name": "._right"}]).json()["error"]["code"] == "unknown_lora"

    names = ["right", "header", "compiled", "lycoris", "linked/adapter_model"]
    jobs = [front.finish(front.submit(seed=1, loras=[{"name": name}])) for name in names]
    [drawn] = {front.download(job) for job in jobs}
    assert drawn != front.download(front.finish(front.submit(seed=1)))
    assert jobs[1]["run"]["loras"] == {"header": sha256(loras / "header.safetensors")}
    local = Bench("sandbox", loras, device="cpu")
    assert local.draw(loras=[{"name": names[0]}]) == local.draw(loras=[{"name": names[-1]}])

    quick = front.finish(front.submit(num_inference_steps=None, loras=[{"name": "quick"}]))["input"]
    assert (quick["num_inference_steps"], quick["sigmas"], quick["terminal_shift"]) == (
        3,
        [1, 0.6, 0.3],
        False,
    )
    failed = front.finish(front.submit(loras=[{"name": "nan"}]), "failed")
    assert failed["error"]["message"].startswith("The LoRA nan cannot be used")


def test_a_lightning_lora_of_every_layer_of_qwen_images_blocks_is_applied(tmp_path):
    folder = random_qwen_image.make_checkpoint(tmp_path / "model")
    generator = torch.Generator().manual_seed(0)
    weights = folder_tensors(folder / "transformer")
    lora = {}
    for name, weight in weights.items():
        if name.startswith("transformer_blocks") and weight.dim() == 2:
            layer = name.removesuffix(".weight")
            down = torch.randn(4, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
            up = torch.randn(len(weight), 4, generator=generator) / 4
            lora |= {
                f"{layer}.lora_down.weight": down,
                f"{layer}.lora_up.weight": up,
                f"{layer}.alpha": torch.tensor(2),
            }
            weights[name] = weight + up @ down / 2
    (tmp_path / "loras").mkdir()
    save_file(lora, tmp_path / "loras/lightning.safetensors")
    save_file(weights, tmp_path / "merged")
    merged = Bench(folder, device="cpu", transformer=str(tmp_path / "merged")).draw()
    bench = Bench(folder, tmp_path / "loras", device="cpu")
    assert (
        difference(bench.draw(loras=[{"name": "lightning"}]), merged)
        < 0.05
        < 2
        < difference(bench.draw(), merged)
    )
