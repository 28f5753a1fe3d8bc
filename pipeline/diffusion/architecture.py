"""The half of a picture family that needs no torch. The other half is its `Denoiser`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.config import Defaults, Extras, ModelIndex, SchedulerConfig
from inkmill.pipeline.diffusion.request.fields import Request
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Limits
from inkmill.pipeline.networks.language.tokenizer import TokenChunks
from inkmill.pipeline.pictures.sizes import LEAST_SIDE, TOKEN_PIXELS, Size
from inkmill.pipeline.weights.layouts import Layout

if TYPE_CHECKING:
    from inkmill.pipeline.diffusion.denoiser import Denoiser
    from inkmill.pipeline.diffusion.parts import Parts

OPERATIONS_PER_SECOND = 640e12  # Costs are seconds on an H100, which sustains this.


class Architecture(ABC):
    """What a checkpoint's configuration files say: its grid, its matrices, its tokens and its costs.

    The API uses it to check and price a request, and a worker to prepare one. A family writes the three
    abstract methods, and overrides whichever defaults do not suit it.
    """

    description = "Draws pictures."
    size_multiple = TOKEN_PIXELS  # An output's sides are multiples of this.
    alpha = False  # whether it can draw transparency
    heads = 1  # `--gpus` must divide them.
    references = range(11)  # how many a job may have
    least_reference_pixels = 0
    takes_mask_hint = False  # whether it was trained to read a mask as one more reference
    writes = False  # whether its encoder can rewrite a prompt or answer it
    has_prefix = False  # whether it keeps keys and values that `--prefix-fp8` can compress
    token_cost = 0.0  # of writing one token
    scheduler = SchedulerConfig()
    sample_sigmas: tuple[float, ...] | None = None
    defaults = Defaults()
    examples: tuple[str, ...] = ()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def read_diffusers_layout(self, pipeline: str) -> Extras:
        """Take the schedule and defaults from a checkpoint of this pipeline. Raises SetupError."""
        checkpoint = self.checkpoint
        index = checkpoint.read("model_index.json", ModelIndex)
        if index.pipeline != pipeline:
            raise SetupError(
                f"In model_index.json of the model {checkpoint.source}, _class_name is {index.pipeline}, but "
                f"this family runs {pipeline}."
            )
        extras = Extras.read(checkpoint)
        self.scheduler = checkpoint.read("scheduler/scheduler_config.json", SchedulerConfig)
        self.sample_sigmas = index.sample_sigmas
        self.description = extras.description or self.description
        self.examples = extras.examples
        self.defaults = self.defaults.model_copy(update=extras.defaults.model_dump(exclude_unset=True))
        return extras

    @abstractmethod
    def layouts(self) -> Mapping[str, Layout]:
        """The transformer's matrices, by name. Loading, LoRA and the number formats follow from them."""

    @abstractmethod
    def tokenize(self, prompt: str, references: Sequence[Size], param: str) -> TokenChunks:
        """A prompt's tokens, from any thread. Raises InputError for `param` if it is too long."""

    @abstractmethod
    def load(self, parts: "Parts") -> "Denoiser[Any]":
        """Import torch, and put the weights on the device. Raises SetupError."""

    def tokenize_chat(
        self, turns: Sequence[tuple[str, str]], references: Sequence[Size], shown: int
    ) -> TokenChunks:
        """A family that writes gives a conversation's tokens, with the first `shown` references in it."""
        raise NotImplementedError

    def surely_fits(self, texts: Sequence[str], references: Sequence[Size]) -> bool:
        """Whether these are so short that the API need not load a tokenizer to know that they fit."""
        return False

    def word(self, request: Request, prompt: str) -> str:
        """What the model is told, when it should draw `prompt`."""
        return prompt

    def shaping_reference(self, request: Request) -> int:
        """The index of the reference that gives an edit its shape."""
        return 0

    def default_size(self, request: Request, references: Sequence[Size], limits: Limits) -> tuple[Size, str]:
        """The size that diffusers draws if none is asked for, and the field that it follows from."""
        if not references:
            return Size(request.resolution, request.resolution), "resolution"
        index = self.shaping_reference(request)
        return references[index], f"images[{index}]"

    def published_steps(self, request: Request, size: Size, count: int) -> Sequence[int] | None:
        """The `count` best steps to compute, if someone has published them for exactly this kind of job."""
        return None

    def check_lone_transformer(self, source: str) -> None:
        """Raise SetupError if this `--transformer` needs `--model` to say which checkpoint it is from."""
        return

    @property
    def least_resolution(self) -> int:
        return max(LEAST_SIDE, math.ceil(math.sqrt(self.least_reference_pixels)))

    @property
    def parameters(self) -> int:
        return sum(layout.inner * sum(layout.parts.values()) for layout in self.layouts().values())

    def pass_cost(self, size: Size, references: Sequence[Size]) -> float:
        """One pass of the transformer, for one guidance branch."""
        return 2 * self.parameters * size.tokens / OPERATIONS_PER_SECOND

    def condition_cost(self, references: Sequence[Size], branches: int) -> float:
        """What a job does once, before its steps."""
        return 0

    def decode_cost(self, size: Size) -> float:
        return 0

    def least_memory_bytes(self, options: EngineOptions) -> int:
        """The least GPU memory that holds the weights and one default job."""
        return self.parameters * value_bytes(options.precision, options)


def value_bytes(precision: str | None, options: EngineOptions) -> int:
    """The size of one weight on a GPU. With no `precision`, it is that of the working precision."""
    if precision in ("fp8", "int8"):
        return 1
    return 4 if options.precision == "fp32" else 2
