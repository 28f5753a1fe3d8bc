"""Runs jobs through the code of HunyuanImage's makers, for `inkmill compare`.

    python hunyuan_makers.py CLONE CHECKPOINT FOLDER

That code needs transformers 4, so this runs in another environment, and imports nothing of ours. FOLDER has
jobs.json, whose `images` are paths. For each job it gets NAME.txt, and NAME.png if there is a picture.
"""

import contextlib
import json
import sys
import types
from pathlib import Path
from typing import Any

import torch
from PIL import Image


def load(clone: Path, checkpoint: Path) -> Any:
    """It differs only in that noise is drawn on the CPU, and a reference's latents are a mean."""
    package = sys.modules["hunyuan_image_3"] = types.ModuleType("hunyuan_image_3")
    package.__path__ = [str(clone / "hunyuan_image_3")]
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        _pretend_to_have_a_gpu()
    from hunyuan_image_3 import autoencoder_kl_3d, hunyuan_image_3_pipeline, modeling_hunyuan_image_3
    from transformers import GenerationConfig

    dtype = torch.bfloat16 if on_gpu else torch.float32

    def noise(
        shape: tuple[int, ...], generator: list[torch.Generator], device: Any, **_: Any
    ) -> torch.Tensor:
        own = torch.Generator().manual_seed(generator[0].initial_seed())
        return torch.randn(shape, generator=own, dtype=torch.bfloat16).to(device, dtype)

    hunyuan_image_3_pipeline.randn_tensor = noise
    autoencoder_kl_3d.DiagonalGaussianDistribution.sample = lambda self, _=None: self.mean
    model = modeling_hunyuan_image_3.HunyuanImage3ForCausalMM.from_pretrained(
        checkpoint, dtype=dtype, device_map="auto" if on_gpu else None, use_safetensors=True
    )
    model.load_tokenizer(checkpoint)
    model.tokenizer.conversation.stop_token_ids = [model.tokenizer.eos_token_id]
    model.generation_config = GenerationConfig.from_pretrained(checkpoint, do_sample=False)
    model.image_processor.postprocess_outputs = lambda *_, **__: None
    return model


def run(model: Any, job: dict[str, Any]) -> tuple[str, Image.Image | None]:
    """`job` is a plan's input, whose `system_prompt` has been filled in."""
    given = {
        "prompt": job["prompt"],
        "image": [Image.open(path) for path in job["images"]] or None,
        "system_prompt": job["system_prompt"],
        "max_new_tokens": job["max_tokens"],
        "infer_align_image_size": True,  # A reference is then scaled to the model's size, and not cropped.
    }
    if job["output"] == "text":
        inputs = model.prepare_model_inputs(**given)
        ids = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        return model.tokenizer.decode(ids, skip_special_tokens=True), None
    model.generation_config.diff_guidance_scale = job["guidance_scale"]
    model.generation_config.diff_infer_steps = job["num_inference_steps"]
    words, (image,) = model.generate_image(
        **given,
        seed=job["seed"],
        image_size=f"{job['height']}x{job['width']}" if job["width"] else "auto",
        bot_task=job["bot_task"].replace("vanilla", "image"),
        use_system_prompt="custom",
    )
    return words[0] if words else "", image


def _pretend_to_have_a_gpu() -> None:
    empty = torch.empty
    vars(torch.cuda)["set_device"] = lambda _: None
    vars(torch.cuda.nvtx)["range"] = lambda _: contextlib.nullcontext()
    vars(torch)["empty"] = lambda *shape, **more: empty(*shape, **more | _off_the_gpu(more))


def _off_the_gpu(options: dict[str, Any]) -> dict[str, Any]:
    return {"device": "cpu"} if options.get("device") == "cuda" else {}


if __name__ == "__main__":
    clone, checkpoint, folder = map(Path, sys.argv[1:])
    loaded = load(clone, checkpoint)
    for name, each in json.loads((folder / "jobs.json").read_text()).items():
        text, picture = run(loaded, each)
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")
        if picture:
            picture.save(folder / f"{name}.png")
