"""Our engine and diffusers' pipeline at the published size, on the same random weights, built on the GPU."""

import gc
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from harness.random_checkpoint import RandomWeights, Shape, empty_components, write_configuration
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.loading import assemble
from inkmill.pipeline.diffusion.model import QwenImage
from inkmill.pipeline.diffusion.task import ImageTask
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.families.qwen_image_21 import parity
from inkmill.pipeline.family import Attachment, Limits, LoraStore
from inkmill.pipeline.kernels.select import choose_modes

PROMPT = "a red kite over the blue sea, and the provided sky"
LOSSY = {
    "fp8 transformer": {"precision": "fp8"},
    "fp8 transformer, MLPs kept in bf16": {"precision": "fp8", "keep_bf16": ("img_mlp",)},
    "fp8 encoder": {"encoder_precision": "fp8"},
    "fp8 prefix values": {"prefix_fp8": "values"},
    "fp8 prefix keys and values": {"prefix_fp8": "both"},
}


@cache
def configuration() -> Path:
    return write_configuration(Path(tempfile.mkdtemp(prefix="inkmill-")), Shape())


def picture(seed: int, width: int = 1024, height: int = 1024, alpha: bool = False) -> bytes:
    return parity.picture(seed, width, height, alpha)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Bench:
    """An engine with no service around it. With no `source`, it has the published size and random weights."""

    def __init__(
        self, source: str | Path | None = None, loras: LoraStore | None = None, **choices: Any
    ) -> None:
        checkpoint, options = Checkpoint.locate(str(source or configuration())), EngineOptions(**choices)
        self.model = QwenImage(checkpoint, Limits(max_images=10), loras)
        if source:
            self.engine: Any = self.model.load(options)
        else:
            modes = choose_modes(self.model.config, options)
            self.engine = assemble(
                checkpoint, self.model.config, options, modes, lambda _, *to: RandomWeights(*to), loras
            )

    def task(self, files: Sequence[bytes] = (), owner: str = "owner", **request: Any) -> ImageTask:
        request = {"prompt": PROMPT, "seed": 7, "images": ["file"] * len(files)} | request
        if mask := request.get("mask"):
            files, request["mask"] = [*files, mask], "file"
        plan = self.model.plan(request, [Attachment(data, "file") for data in files])
        return self.engine.prepare(plan.input, files, owner=owner, indexes=range(plan.outputs))

    def start(self, files: Sequence[bytes] = (), **request: Any) -> ImageTask:
        task = self.task(files, **request)
        self.engine.start(task)
        return task

    def denoise(self, *tasks: ImageTask) -> None:
        """Step started tasks together to their ends."""
        while batch := [sample for task in tasks for sample in task.samples if sample.step < sample.steps]:
            self.engine.step(batch)

    def finish(self, *tasks: ImageTask) -> list[bytes]:
        """Every file of every task."""
        self.denoise(*tasks)
        files = [self.engine.finish(sample).encode().data for task in tasks for sample in task.samples]
        for task in tasks:
            self.engine.release(task)
        return files

    def draw(self, files: Sequence[bytes] = (), **request: Any) -> bytes:
        return self.finish(self.start(files, **request))[0]


def reference_pipeline(dtype: torch.dtype, device: str = "cuda") -> Any:
    from diffusers import FlowMatchEulerDiscreteScheduler, QwenImage21Pipeline
    from transformers import Qwen3VLProcessor

    folder, weights = configuration(), RandomWeights(torch.device(device), dtype)
    components = empty_components(folder)
    for network in components.values():
        shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        network.load_state_dict(
            {name: weights.take(name, *shape) for name, shape in shapes.items()}, assign=True
        )
        network.to(device).eval().requires_grad_(False)
    pipeline = QwenImage21Pipeline(
        scheduler=FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
        processor=Qwen3VLProcessor.from_pretrained(folder / "processor"),
        **components,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
