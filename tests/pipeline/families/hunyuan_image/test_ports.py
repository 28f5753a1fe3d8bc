"""Against the two packages that have parts of the model: nemo-automodel and transformers."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import Siglip2ImageProcessor, Siglip2VisionConfig, Siglip2VisionModel

from harness.full_size import Bench
from harness.hunyuan_checkpoint import SMALL, make_checkpoint
from harness.overlays import overlay
from inkmill.pipeline.diffusion.denoiser import Move

# That package gives every layer the first one's experts.
UNIFORM = {"moe_topk": 2, "moe_intermediate_size": 32, "num_shared_expert": 1}


def tensors_of(folder):
    return {name: each for shard in folder.glob("*.safetensors") for name, each in load_file(shard).items()}


@torch.compiler.set_stance("force_eager")
@torch.inference_mode()
def test_a_velocity_and_a_texts_logits_are_nemos(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(overlay("nemo-automodel", "nemo-automodel==0.7.0"))
    from nemo_automodel.components.models.common import BackendConfig
    from nemo_automodel.components.models.hunyuan_image3.config import HunyuanImage3Config
    from nemo_automodel.components.models.hunyuan_image3.model import HunyuanImage3ForCausalMM

    bench = Bench(make_checkpoint(tmp_path, changes=UNIFORM), device="cpu")
    template = bench.model.architecture.template
    image, time = template.marks("<img>", "<timestep>")
    config = json.loads((tmp_path / "config.json").read_text())
    config = HunyuanImage3Config(
        **config, image_token_id=image, timestep_token_id=time, torch_dtype="float32"
    )
    backend = BackendConfig(
        attn="sdpa", linear="torch", rms_norm="torch", experts="torch", dispatcher="torch"
    )
    theirs = HunyuanImage3ForCausalMM(config, backend=backend).eval()
    missing, _ = theirs.load_state_dict(theirs.state_dict_adapter.from_hf(tensors_of(tmp_path)), strict=False)
    assert not missing

    task = bench.start(bot_task="vanilla", size="304x208", guidance_scale=1)
    recipe = task.recipe
    denoiser = bench.engine.denoiser
    latents = task.samples[0].latents
    (hidden,), _ = denoiser.advance([Move(recipe.branches[0], latents, 1)])
    text = [
        *template.system(recipe.request),
        *template.lead(recipe.request),
        *template.question(recipe.prompts[0][0]),
    ]
    opening = [*template.marks("<answer>"), *template.picture_opening, template.ratio(recipe.size), time]
    ids = torch.tensor([[*text, *opening, *[image] * len(latents)]])
    (wanted,) = theirs(ids, latents.T.reshape(1, -1, *recipe.size.grid), recipe.timesteps[1:2])
    torch.testing.assert_close(
        denoiser.read_out(recipe.branches[0], hidden, 1), wanted[0].flatten(1).T, atol=2e-4, rtol=0
    )
    logits = denoiser.model.logits(denoiser.model.read([text])[0])
    torch.testing.assert_close(logits, theirs.forward_text(torch.tensor([text]))[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [(64, 64), (131, 77), (33, 500), (1000, 999)])
@torch.inference_mode()
def test_the_vision_tower_is_transformers(hunyuan, folders, size):
    sizes = {name: value for name, value in SMALL["vit"].items() if name != "use_return_dict"}
    theirs = Siglip2VisionModel(Siglip2VisionConfig(**sizes, vision_use_head=False)).eval()
    stored = tensors_of(folders["instruct"])
    theirs.load_state_dict(
        {name: stored[f"vision_model.{name.removeprefix('vision_model.')}"] for name in theirs.state_dict()}
    )
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    inputs = Siglip2ImageProcessor(**SMALL["vit_processor"])(Image.fromarray(pixels), return_tensors="pt")
    tower = hunyuan.engine.denoiser._vision.tower
    seen = tower.see(tower.resized(torch.from_numpy(pixels)))
    assert list(seen.grid) == inputs["spatial_shapes"][0].tolist()
    torch.testing.assert_close(seen.embeddings, theirs(**inputs).last_hidden_state[0], atol=1e-4, rtol=0)
