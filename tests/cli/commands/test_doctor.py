import os
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from harness import random_qwen_image, studio
from harness.ports import free_port
from inkmill.cli.checks.trial_job import run_trial_job
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.families.qwen3_tts import loading
from inkmill.pipeline.kernels.self_check import BlockShape
from inkmill.pipeline.networks.dit.trial import try_layer


def doctor(cluster, **settings):
    """Its exit code, and each subject's line."""
    process = cluster.run("doctor", **settings)
    code = process.wait(120)
    lines = [line.split(maxsplit=2) for line in process.log.splitlines()]
    return code, {
        words[1]: f"{words[0]} {words[2]}" for words in lines if words[0] in ("ok", "skipped", "FAILED")
    }


def test_a_sound_service_passes_and_its_s3_link_is_really_downloaded(service):
    code, found = doctor(service)
    assert code == 0, found
    assert [subject for subject, line in found.items() if not line.startswith("ok")] == ["kernels"]
    assert found["pairing"] == "ok Redis and the store belong together."
    code, found = doctor(service, store_public_url=f"http://127.0.0.1:{free_port()}")
    assert (code, found["links"].startswith("FAILED A signed link")) == (1, True)


def test_a_new_machine_passes_and_can_then_be_started(cluster):
    code, found = doctor(cluster, redis_url=None)
    assert (code, found["Redis"][:7], found["links"][:7]) == (0, "skipped", "skipped")
    assert doctor(cluster)[1]["pairing"] == "ok Redis and the store are both new."
    cluster.start_api()
    code, found = doctor(cluster)
    assert (code, found["links"]) == (0, "ok A signed link downloaded its file.")
    code, found = doctor(cluster, store=cluster.folder / "mistyped")
    assert (code, found["pairing"][:6]) == (1, "FAILED")


def test_every_fault_is_named_in_one_run(cluster, tmp_path):
    cluster.redis.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    save_file({"a.weight_scale_2": torch.ones(1)}, tmp_path / "file")
    settings = {"device": "cuda:63", "vae": tmp_path / "file", "store": tmp_path / "file", "loras": tmp_path}
    code, found = doctor(cluster, **settings)
    causes = {"machine": "no such GPU", "model": "nvfp4", "Redis": "noeviction", "store": ""}
    assert code == 1
    for subject, cause in causes.items():
        assert found[subject].startswith("FAILED")
        assert cause in found[subject]


@pytest.mark.parametrize(
    ("damaged", "subject", "cause"),
    [
        ("processor/tokenizer.json", "model", "The tokenizer in"),
        ("transformer/diffusion_pytorch_model.safetensors", "job", "diffusion_pytorch_model.safetensors"),
    ],
)
def test_a_model_that_could_not_run_a_job_is_a_fault(cluster, tmp_path, damaged, subject, cause):
    folder = shutil.copytree(Checkpoint.locate("sandbox").folder, tmp_path / "copy")
    os.truncate(folder / damaged, 1000)
    code, found = doctor(cluster, model=folder)
    assert (code, found[subject][:6]) == (1, "FAILED")
    assert cause in found[subject]


def test_each_further_model_is_checked_as_far_as_this_machine_can(cluster, tmp_path):
    folders = studio.make_checkpoints(tmp_path)
    folders["edit"] = random_qwen_image.make_checkpoint(tmp_path / "edit", edits=True)
    cut = shutil.copytree(folders["speech"], tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 1000)
    os.truncate(folders["edit"] / "processor/tokenizer.json", 1000)
    bare = shutil.copytree(folders["draw"], tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    (folders["draw"] / "tokenizer/vocab.json").unlink()
    expected = {
        f"speech=qwen3-tts:{folders['speech']}": "ok .*for speech. Its weights were not loaded",
        f"bare=qwen-image:{bare}": "ok .*for bare",
        f"draw=qwen-image:{folders['draw']}": "FAILED .*draw: The tokenizer in",
        f"edit=qwen-image-edit:{folders['edit']}": "FAILED .*edit: The tokenizer in",
        f"cut=qwen3-tts:{cut}": "FAILED .*cut: .*model.safetensors cannot be read",
        f"needed=qwen-image:{tmp_path}/absent": "FAILED .*needed: .*The API would not start",
        f"far=qwen3-tts:{tmp_path}/absent": "skipped .*far: .*not a folder.*will take its jobs",
        "remote=openai-image:any": "skipped .*remote runs on another server",
    }
    process = cluster.run("doctor", more_models=",".join(expected))
    assert process.wait(120) == 1
    assert [line for line in expected.values() if not re.search(line, process.log)] == [], process.log
    assert "Not well: others (draw), others (edit), others (cut), others (needed)." in process.log

    process = cluster.run("doctor", more_models=f"far=qwen-image-edit:{tmp_path}/absent")
    assert (process.wait(120), "Not checked: far. The rest is well." in process.log) == (0, True)


def test_the_miniature_stands_in_for_weights_that_are_on_the_hub():
    finding = run_trial_job(None, "Qwen/Qwen-Image-2.1", EngineOptions(device="cpu", precision="int8"))
    assert "on the hub. In their place, sandbox loaded and ran a small job on the cpu" in finding


def test_an_upstream_that_does_not_answer_is_a_fault(cluster):
    code, found = doctor(
        cluster, family="qwen3-tts", model=None, upstream=f"http://127.0.0.1:{free_port()}/v1"
    )
    assert (code, found["upstream"]) == (1, "FAILED The upstream cannot be reached.")


@pytest.mark.parametrize(
    ("shape", "precision"),
    [(BlockShape(256, 256, True), "int8"), (BlockShape(256, 512, False, 2, True), "fp32")],
)
def test_a_layer_of_either_kind_is_timed_with_no_checkpoint(shape, precision):
    finding = try_layer(EngineOptions(device="cpu", precision=precision), shape, rows=16)
    assert float(re.search(f"takes (.*) ms at 1024x1024 in {precision}", finding)[1]) > 0


def test_a_layer_of_the_talker_is_timed_with_no_checkpoint(monkeypatch):
    monkeypatch.setattr(loading, "_TRIAL_STACK", loading._TRIAL_STACK.model_copy(update={"hidden_size": 32}))
    finding = loading.try_layer(EngineOptions(device="cpu"))
    assert float(re.fullmatch(r"The plain kernels .* takes (.*) ms\.", finding)[1]) > 0
