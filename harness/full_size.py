"""Our engine and diffusers' pipeline at the published size, on the same random weights, built on the GPU."""

import gc
import tempfile
import warnings
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from harness import random_checkpoint, random_qwen_image
from harness.random_checkpoint import RandomWeights, Shape, empty_components, stored_name
from inkmill import pipeline
from inkmill.cli.checks import parity
from inkmill.pipeline import catalog
from inkmill.pipeline.diffusion.task import ImageTask
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Limits, LoraStore
from inkmill.pipeline.local import InputWarning, Pipeline

PROMPT = "a red kite over the blue sea, and the provided sky"
FAMILIES = ("qwen-image-2.1", "qwen-image", "qwen-image-edit")
LOSSY = {
    "int8 transformer": {"precision": "int8"},
    "int8 encoder": {"encoder_precision": "int8"},
    "fp8 transformer": {"precision": "fp8"},
    "fp8 transformer, MLPs kept in bf16": {"precision": "fp8", "keep_bf16": ("img_mlp",)},
    "fp8 encoder": {"encoder_precision": "fp8"},
    "fp8 prefix values": {"prefix_fp8": "values"},
    "fp8 prefix keys and values": {"prefix_fp8": "both"},
}


@cache
def configuration(family: str = FAMILIES[0]) -> Path:
    """A folder with all of a full-size checkpoint but its weights. The edit model is like 2511.

    Writing one imports transformers, which takes seconds, so it is kept for other processes.
    """
    writers = b"".join(
        Path(module.__file__).read_bytes() for module in (random_checkpoint, random_qwen_image)
    )
    folder = Path(tempfile.gettempdir(), f"inkmill-{zlib.crc32(writers):x}", f"random-{family}-model")
    with FileLock(f"{folder.parent}.lock"):
        if (folder / "model_index.json").exists():
            return folder
        if family == FAMILIES[0]:
            return random_checkpoint.write_configuration(folder, Shape())
        edits = family == "qwen-image-edit"
        return random_qwen_image.write_configuration(folder, Shape(transformer={"zero_cond_t": edits}), edits)


def picture(seed: int, width: int = 1024, height: int = 1024, alpha: bool = False) -> bytes:
    return parity.picture(seed, width, height, alpha)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def random_weights(_component: str, device: torch.device, dtype: torch.dtype) -> RandomWeights:
    return RandomWeights(device, dtype)


class Bench:
    """An engine in this process, whose jobs have a default prompt and seed.

    With no `source`, its weights are random, and its size is that of `configured` or else the published.
    """

    def __init__(
        self,
        source: str | Path | None = None,
        loras: LoraStore | None = None,
        family: str = FAMILIES[0],
        weights: Any = random_weights,
        configured: Path | None = None,
        **choices: Any,
    ) -> None:
        if source:
            self.pipeline = pipeline.load(source, loras=loras, max_images=10, model_name="", **choices)
        else:
            model = catalog.open_model(
                str(configured or configuration(family)), None, Limits(max_images=10), loras
            )
            self.pipeline = Pipeline(model, model.load(EngineOptions(**choices), weights))
        self.model: Any = self.pipeline.model
        self.engine: Any = self.pipeline.engine
        self.denoise = self.pipeline.run

    def task(self, files: Sequence[bytes] = (), owner: str = "owner", **request: Any) -> ImageTask:
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            return self.pipeline.prepare(
                **{"prompt": PROMPT, "seed": 7, "images": files} | request, owner=owner
            )

    def start(self, files: Sequence[bytes] = (), **request: Any) -> ImageTask:
        task = self.task(files, **request)
        self.engine.start(task)
        return task

    def finish(self, *tasks: ImageTask) -> list[bytes]:
        """Every file of every task."""
        return [artifact.data for artifact in self.pipeline.finish(*tasks)]

    def draw(self, files: Sequence[bytes] = (), **request: Any) -> bytes:
        return self.finish(self.start(files, **request))[0]


def reference_pipeline(dtype: torch.dtype, family: str = FAMILIES[0], device: str = "cuda") -> Any:
    from diffusers import DiffusionPipeline

    folder = configuration(family)
    weights = RandomWeights(torch.device(device), dtype)
    components = empty_components(folder)
    for network in components.values():
        shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        tensors = {name: weights.take(stored_name(network, name), *shape) for name, shape in shapes.items()}
        network.load_state_dict(tensors, assign=True)
        network.to(device).eval().requires_grad_(False)
    reference = DiffusionPipeline.from_pretrained(folder, **components)
    reference.set_progress_bar_config(disable=True)
    return reference
