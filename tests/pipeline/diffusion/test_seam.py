"""Runs the picture family in docs/adding-a-family.md through each of the engine's features."""

import re
import shutil
from importlib import import_module

import torch
from safetensors.torch import save_file

from harness.commands import ROOT
from harness.full_size import picture
from harness.random_checkpoint import RandomLoras
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.local import Pipeline
from tests.pipeline.diffusion.runtime.test_masks import mask


def test_the_guides_picture_family_batches_masks_previews_adapts_and_forecasts(
    qwen_image, tmp_path, monkeypatch
):
    (tmp_path / "paints").mkdir()
    guide = (ROOT / "docs/adding-a-family.md").read_text()
    for name, code in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", guide):
        (tmp_path / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(qwen_image / "vae", tmp_path / "vae")
    (tmp_path / "transformer").mkdir()
    torch.manual_seed(0)
    weights = {"mix.weight": torch.randn(20, 20) / 4, "letters.weight": torch.randn(256, 20)}
    save_file(weights, tmp_path / "transformer/model.safetensors")

    mist = import_module("paints.mist").Mist
    model = mist(str(tmp_path), loras=RandomLoras(mist(str(tmp_path)).architecture.layouts(), rank=2))
    pipeline = Pipeline(model, model.load(EngineOptions(device="cpu")))
    pipeline.engine.warm_up()
    usual = {"seed": 1, "resolution": 64, "num_inference_steps": 4}
    changes = [
        {},
        {"density": 3},
        {"negative_prompt": "rain", "true_cfg_scale": 4},
        {"loras": [{"name": RandomLoras.NAME}]},
        {"steps_computed": [0, 1]},
        {"images": [picture(0, 64, 64)], "mask": mask((64, 64), (0, 0, 31, 63))},
    ]
    alone = [pipeline.finish(pipeline.start("fog", **usual, **change))[0].data for change in changes]
    assert len(set(alone)) == len(changes)
    tasks = [pipeline.start("fog", **usual, **change) for change in changes]
    assert pipeline.engine.preview(tasks[0].samples[0]).encode().width == 16
    assert [artifact.data for artifact in pipeline.finish(*tasks)] == alone
