"""The jobs on which HunyuanImage must agree with its makers' code, and that code's answers."""

import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from inkmill.cli.checks.parity import Answer, picture
from inkmill.infra.errors import Misconfigured
from inkmill.pipeline.families.hunyuan_image.model import HunyuanImage
from inkmill.pipeline.families.hunyuan_image.request import HunyuanImageInput


def cases(model: HunyuanImage, steps: int) -> dict[str, dict[str, Any]]:
    sizes = model.architecture.config.sizes
    usual = {"prompt": "a red kite over the sea", "seed": 7, "temperature": 0, "exact_size": False}
    changes: dict[str, dict[str, Any]] = {
        "plain": {"bot_task": "vanilla", "size": str(sizes[13])},
        "reasoning": {"bot_task": "think_recaption"},
        "two-references": {"bot_task": "recaption", "images": [picture(1, 514, 556), picture(2, 300, 200)]},
        "answer": {"output": "text", "images": [picture(1, 514, 556)]},
    }
    return {name: usual | {"num_inference_steps": steps} | change for name, change in changes.items()}


def makers_answers(
    model: HunyuanImage, requests: Mapping[str, Mapping[str, Any]], clone: Path, python: str
) -> dict[str, Answer]:
    """`clone` is a checkout of their repository, and `python` has the packages that it needs."""
    architecture = model.architecture
    architecture.checkpoint.fetch("*.safetensors", "*.json")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        jobs = {}
        for name, request in requests.items():
            paths = [folder / f"{name}.{index}.input" for index in range(len(request.get("images", ())))]
            for path, data in zip(paths, request.get("images", ()), strict=True):
                path.write_bytes(data)
            parsed = model.sized(model.parse({**request, "images": [str(path) for path in paths]}), [])
            assert isinstance(parsed, HunyuanImageInput)
            jobs[name] = parsed.model_dump() | {"system_prompt": architecture.template.system_prompt(parsed)}
        (folder / "jobs.json").write_text(json.dumps(jobs))
        script = Path(__file__).with_name("hunyuan_makers.py")
        if subprocess.run([python, "-P", script, clone, architecture.checkpoint.folder, folder]).returncode:
            raise Misconfigured(f"The makers' code in {clone} failed under {python}. Its error is above.")
        return {name: _answer(folder, name) for name in requests}


def _answer(folder: Path, name: str) -> Answer:
    path = folder / f"{name}.png"
    image = Image.open(path).convert("RGBA") if path.exists() else None
    return Answer((folder / f"{name}.txt").read_text(encoding="utf-8"), image)
