"""A job's state in the engine."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.device.timeline import Meter
from inkmill.pipeline.diffusion.cost import Costs
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.engine import Sample, Task
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.networks.language.tokenizer import TokenChunks
from inkmill.pipeline.networks.language.writer import Writing
from inkmill.pipeline.pictures.masks import Inpainting
from inkmill.pipeline.pictures.sizes import Size


@dataclass(frozen=True)
class Reference:
    """A picture at the sizes that the model sees it, on the host."""

    size: Size
    digest: bytes
    pixels: Tensor  # RGBA bytes, for the VAE
    view: Tensor  # RGB bytes, flattened over white, for the encoder
    shape: Size  # the file's own


class Canvas(NamedTuple):
    """The picture to keep and the tokens to change, on the host, for a model that cannot read a mask."""

    picture: Reference  # the first reference, at the output's size
    changes: Tensor  # [tokens, 1]: whether the mask touches each token


class Unmasked(NamedTuple):
    """A canvas on the device."""

    latents: Tensor
    changes: Tensor


@dataclass(eq=False)
class Recipe:
    """What a job's outputs share."""

    request: Request
    owner: str  # Cached results are shared only among one owner's jobs.
    size: Size  # on the model's grid
    sigmas: list[float]  # the noise level before each step, and after the last
    timesteps: Tensor  # and the model's own number for each step, on the host
    references: list[Reference]  # A mask is the last, for a model that takes it as a hint.
    adapter: Adapter | None  # on the host
    costs: Costs
    inpainting: Inpainting | None
    writing: Writing | None
    prompts: list[TokenChunks] = field(default_factory=list)  # the tokens of each guidance branch
    init_image: Reference | None = None  # at the output's size
    canvas: Canvas | None = None
    unmasked: Unmasked | None = None
    rows: int = 0  # what one output adds to a step
    revised_prompt: str | None = None
    meter: Meter = field(default_factory=Meter)
    context: Any = None  # whatever the denoiser keeps until the job is drawing
    branches: Sequence[Any] = ()  # what the denoiser made of each prompt, while the job is drawing

    @property
    def computed(self) -> Sequence[int] | None:
        """The steps on which the transformer runs, if any are forecast. The first that is taken is 0."""
        steps = self.request.steps_computed
        first = self.request.first_step
        return [step - first for step in steps] if isinstance(steps, list) else None


class Computed(NamedTuple):
    """The last block's output at one step, for each branch. Forecasts are made from the latest two."""

    step: int
    hidden: Sequence[Tensor]


@dataclass(eq=False, kw_only=True)
class ImageSample(Sample):
    """One output. For a text answer, a step is a token."""

    recipe: Recipe
    index: int
    seed: int
    noise_seed: int = 0
    steps: int
    drawn: Future[Tensor] | None  # its noise while that is being drawn; a text answer has none
    latents: Tensor = field(default_factory=lambda: torch.empty(0))  # [tokens, channels], always in fp32
    step: int = 0
    velocity: Tensor | None = None  # the latest prediction
    velocity_step: int = 0  # and the step that made it
    history: Sequence[Computed] = ()
    noise: Tensor | None = None  # what it began with, if the job has a canvas

    def wait_for_noise(self) -> None:
        """Take the first latents from the thread that draws them."""
        if self.drawn:
            self.latents = self.drawn.result()
            self.drawn = None

    @property
    def tokens(self) -> int:
        recipe = self.recipe
        return 0 if recipe.writing and not recipe.branches else recipe.rows

    @property
    def step_cost(self) -> float:
        """A forecast is all but free, so the steps that are left share the cost of the computed ones."""
        recipe = self.recipe
        if recipe.computed is None or self.step >= self.steps:
            return recipe.costs.step
        passes_left = sum(step >= self.step for step in recipe.computed)
        return recipe.costs.step * passes_left / (self.steps - self.step)

    @property
    def finish_cost(self) -> float:
        return self.recipe.costs.finish


@dataclass(eq=False, kw_only=True)
class ImageTask(Task):
    """One picture job: what its outputs share, and a sample for each of them."""

    recipe: Recipe
    samples: Sequence[ImageSample]
    cost: float
    lora_digests: Mapping[str, str] = field(default_factory=dict)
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
        self.recipe.branches = ()
        self.recipe.context = None
        self.recipe.references = []
        self.recipe.adapter = None
        self.recipe.init_image = None
        self.recipe.canvas = None
        self.recipe.unmasked = None
        if self.writing:
            self.writing.pending = None
            self.writing.cache = None
        for sample in self.samples:
            sample.drawn = None
            sample.latents = torch.empty(0)
            sample.velocity = None
            sample.history = ()
            sample.noise = None
