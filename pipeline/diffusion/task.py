"""A job's state in the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from inkmill.pipeline.diffusion.request import Request
from inkmill.pipeline.families.qwen_image_21.prefix import Reference
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.kernels.pack import BLOCK_ROWS, Lane
from inkmill.pipeline.networks.qwen_vl.writer import Writing
from inkmill.pipeline.pictures.masks import Inpainting
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.timeline import Meter


@dataclass(eq=False)
class Recipe:
    """What a job's outputs share."""

    request: Request
    size: Size
    sigmas: list[float]
    step_cost: float
    finish_cost: float
    inpainting: Inpainting | None
    writing: Writing | None
    revised_prompt: str | None = None
    meter: Meter = field(default_factory=Meter)
    lanes: Sequence[Lane] = ()  # one for each guidance branch, while it is drawing
    modulation: Tensor | None = None  # [steps, 5, width], likewise


@dataclass(eq=False)
class ImageSample:
    """One output. For a text answer, a step is a token."""

    recipe: Recipe
    index: int
    seed: int
    steps: int
    latents: Tensor  # [tokens, channels] in fp32, whatever the model's precision
    step: int = 0
    velocity: Tensor | None = None  # the latest prediction
    velocity_step: int = 0  # and the step that made it

    @property
    def tokens(self) -> int:
        recipe = self.recipe
        if recipe.writing and not recipe.lanes:
            return 0
        return -(-recipe.size.tokens // BLOCK_ROWS) * BLOCK_ROWS * len(recipe.request.prompts)

    @property
    def step_cost(self) -> float:
        return self.recipe.step_cost

    @property
    def finish_cost(self) -> float:
        return self.recipe.finish_cost


@dataclass(eq=False)
class ImageTask:
    recipe: Recipe
    samples: list[ImageSample]
    owner: str
    adapter: Adapter | None  # on the host
    references: list[Reference]  # a mask's hint is the last
    cost: float
    leads: list[tuple[int, ...]] = field(default_factory=list)  # the tokens before each reference
    instructions: list[tuple[int, ...]] = field(default_factory=list)  # and after the last, for each branch
    memory_bytes: int = 0

    @property
    def writing(self) -> Writing | None:
        return self.recipe.writing

    @property
    def text(self) -> str:
        return self.writing.text if self.writing else ""

    @property
    def gpu_seconds(self) -> float:
        return self.recipe.meter.seconds

    def drop_tensors(self) -> None:
        self.recipe.lanes, self.recipe.modulation, self.references, self.adapter = (), None, [], None
        if self.writing:
            self.writing.next = None
        for sample in self.samples:
            sample.latents, sample.velocity = torch.empty(0), None
