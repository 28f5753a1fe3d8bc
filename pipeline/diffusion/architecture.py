"""The half of a picture family that needs no torch. The other half is its `Denoiser`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from inkmill.pipeline.checkpoint import SANDBOX, Checkpoint
from inkmill.pipeline.device.gpus import chosen_gpu, gib
from inkmill.pipeline.diffusion.config import Defaults, Extras, ModelIndex
from inkmill.pipeline.diffusion.cost import OPERATIONS_PER_SECOND, Costs, value_bytes
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.schedule import SchedulerConfig, schedule
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Limits
from inkmill.pipeline.networks.language.tokenizer import TokenChunks
from inkmill.pipeline.pictures.sizes import LEAST_SIDE, TOKEN_PIXELS, Size, fit
from inkmill.pipeline.weights.layouts import Layout

if TYPE_CHECKING:
    import torch

    from inkmill.pipeline.diffusion.denoiser import Denoiser
    from inkmill.pipeline.diffusion.parts import Parts
    from inkmill.pipeline.weights.stored import Weights

_WRITTEN_SHARE = 1 / 4  # Most texts end well short of their limit.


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

    def open_weights(
        self, options: EngineOptions, component: str, device: "torch.device", dtype: "torch.dtype"
    ) -> "Weights":
        """In diffusers' layout, each component has a folder of its name."""
        from inkmill.pipeline.weights.components import open_component

        return open_component(self.checkpoint, options, component, device, dtype)

    def tokenize_chat(self, request: Request, references: Sequence[Size]) -> TokenChunks:
        """A family that writes gives the tokens that its rewrite or its answer follows. Raises InputError."""
        raise NotImplementedError

    def surely_fits(self, request: Request, references: Sequence[Size]) -> bool:
        """Whether its texts are so short that the API need not load a tokenizer to know that they fit."""
        return False

    def full_prompt(self, request: Request, prompt: str) -> str:
        """What the model is told, when it should draw `prompt`."""
        return prompt

    def revised_prompt(self, request: Request, written: str) -> str | None:
        """The new prompt, if there is one, given all that the model wrote in its rewrite."""
        return written

    def branch_prompts(self, request: Request, prompt: str) -> dict[str, str]:
        """What each guidance branch reads, by its field's name, with `prompt` for the request's own."""
        return {
            name: self.full_prompt(request, prompt) if name == "prompt" else text
            for name, text in request.prompts.items()
        }

    def schedule(self, request: Request, size: Size) -> list[float]:
        """The noise level before each step, and after the last."""
        scheduler = self.scheduler.with_shift(request.shift)
        own = request.sigmas or self.sample_sigmas
        return schedule(scheduler, size.tokens, request.num_inference_steps, own, request.terminal_shift)

    def grid_size(self, size: Size) -> Size:
        """The size at which it draws a picture that is to be delivered at `size`."""
        return size.ceiled(self.size_multiple)

    def reference_size(self, request: Request, shape: Size) -> Size:
        """The size at which it sees a reference, unless that shares the output's grid."""
        return fit(shape, request.resolution, self.least_reference_pixels)

    def delivered_size(self, request: Request, drawn: Size, shapes: Sequence[Size]) -> tuple[Size, bool]:
        """For a size that the model chose: that of the file, and whether the picture is stretched to it."""
        return drawn, False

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

    def price(self, request: Request, size: Size, references: Sequence[Size]) -> Costs:
        """The costs of a planned request, whose step count and computed steps are final."""
        branches = len(request.prompts)
        start = self.condition_cost(references, branches)
        written = _WRITTEN_SHARE * request.max_tokens
        if request.output == "text":
            return Costs(start, self.token_cost, written, 0)
        if request.writes:
            start += written * self.token_cost
        steps = request.num_inference_steps - request.first_step
        if isinstance(request.steps_computed, list):
            steps = len(request.steps_computed)
        return Costs(start, branches * self.pass_cost(size, references), steps, self.decode_cost(size))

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

    def common_bytes(self, options: EngineOptions) -> int:
        """How much of that is for the encoder, the VAE and the workspace, which models may share."""
        return 0

    def check_fit(self, options: EngineOptions) -> None:
        """Raise SetupError, before any weights are fetched, if it cannot run as the operator asks."""
        source = self.checkpoint.source
        if self.heads % options.gpus:
            degrees = (str(count) for count in range(1, self.heads + 1) if not self.heads % count)
            raise SetupError(
                f"--gpus is {options.gpus}, but must divide the model's {self.heads} heads: "
                f"{', '.join(degrees)}."
            )
        if options.prefix_fp8 != "none" and not self.has_prefix:
            raise SetupError(f"--prefix-fp8 compresses a prefix cache, and {source} has none.")
        if options.transformer and not options.model_named:
            self.check_lone_transformer(options.transformer)
        gpu = chosen_gpu(options.device)
        needed = self.least_memory_bytes(options)
        if gpu and gpu.memory_bytes < needed:
            eight_bits = EngineOptions(precision="int8", encoder_precision="int8")
            ways = (EngineOptions(offload=True), eight_bits, replace(eight_bits, offload=True))
            offloaded, lossy, both = (gib(self.least_memory_bytes(way)) for way in ways)
            raise SetupError(
                f"{source} needs about {gib(needed)} of GPU memory, and the {gpu.name} has "
                f"{gib(gpu.memory_bytes)}. Use a larger GPU, --offload ({offloaded}, exact but slower), "
                f"--precision int8 --encoder-precision int8 ({lossy}, lossy), both ({both}), "
                f"or --model {SANDBOX}."
            )
