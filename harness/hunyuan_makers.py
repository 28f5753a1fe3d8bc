"""Records what the makers' code makes of our small checkpoints, for the tests to compare with.

    python -m harness.hunyuan_makers CLONE

CLONE is a checkout of Tencent-Hunyuan/HunyuanImage-3.0 at commit 6e9113a. That code needs transformers 4, so
it runs in a process of its own. The record holds each job's words, and every fourth pixel of its picture.
"""

import io
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from harness.hunyuan_checkpoint import make_checkpoint
from harness.overlays import overlay
from inkmill.cli.checks.hunyuan_parity import makers_answers
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.family import Limits

RECORD = Path(__file__).parents[1] / "tests/pipeline/families/hunyuan_image/makers.npz"
STRIDE = 4
_PACKAGES = ("transformers==4.57.1", "tokenizers==0.22.0", "huggingface_hub==0.36.2", "diffusers==0.35.2")
_USUAL = {"prompt": "a red kite.", "seed": 5, "temperature": 0}
# In `images`, each picture is its width and height.
CASES = {
    name: _USUAL | case
    for name, case in {
        "instruct-default": {},
        "instruct-vanilla": {"bot_task": "vanilla", "size": "304x208", "guidance_scale": 4},
        "instruct-vanilla-chooses": {"bot_task": "vanilla", "use_system_prompt": "dynamic"},
        "instruct-think": {"bot_task": "think", "use_system_prompt": "dynamic", "size": "256x256"},
        "instruct-recaption": {"bot_task": "recaption", "system_prompt": "Be brief.", "prompt": "the sea"},
        "instruct-edit": {"images": [(90, 70)], "bot_task": "recaption", "exact_size": False},
        "instruct-edit-three": {"images": [(64, 64), (50, 110), (131, 77)], "size": "240x272"},
        "instruct-answer": {"images": [(90, 70)], "output": "text"},
        "instruct-text": {"output": "text", "system_prompt": "Be brief."},
        "distil-default": {},
        "distil-vanilla": {"bot_task": "vanilla", "size": "208x304", "guidance_scale": 3.3},
        "distil-edit": {"images": [(70, 90), (64, 64)], "bot_task": "think", "exact_size": False},
    }.items()
}


def picture(width: int, height: int) -> bytes:
    coarse = np.random.default_rng(width).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(file, "png")
    return file.getvalue()


def job_input(name: str) -> dict:
    return CASES[name] | {"images": [picture(*size) for size in CASES[name].get("images", ())]}


def main(clone: Path) -> None:
    os.environ["PYTHONPATH"] = str(overlay("hunyuan-makers", *_PACKAGES, "einops", "loguru"))
    record = {}
    for kind in ("instruct", "distil"):
        with tempfile.TemporaryDirectory() as scratch:
            model = open_model(str(make_checkpoint(Path(scratch), kind == "distil")), None, Limits())
            requests = {name: job_input(name) for name in CASES if name.startswith(kind)}
            for name, (words, image) in makers_answers(model, requests, clone, sys.executable).items():
                record[f"{name}.words"] = np.array(words)
                if image:
                    record[f"{name}.size"] = np.array(image.size)
                    record[f"{name}.pixels"] = np.asarray(image)[::STRIDE, ::STRIDE, :3]
    np.savez_compressed(RECORD, **record)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
