"""HunyuanImage-3.0 as the API sees it. No torch here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, JsonValue

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.declared import refusal
from inkmill.pipeline.device.gpus import chosen_gpu
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.config import Defaults
from inkmill.pipeline.diffusion.cost import Costs
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.model import UNAVAILABLE, PictureModel
from inkmill.pipeline.diffusion.request.sizing import asked_size, shaping_picture, within
from inkmill.pipeline.diffusion.schedule import SchedulerConfig
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.families.hunyuan_image.config import GenerationConfig, ModelConfig
from inkmill.pipeline.families.hunyuan_image.forwarding import ForwardedHunyuanImage
from inkmill.pipeline.families.hunyuan_image.memory import Budget
from inkmill.pipeline.families.hunyuan_image.request import SAMPLING_FIELDS, HunyuanImageInput
from inkmill.pipeline.families.hunyuan_image.template import Template
from inkmill.pipeline.family import Attachment, Limits, Plan
from inkmill.pipeline.forwarded.images import MOST_STEPS, ImageRequest
from inkmill.pipeline.forwarded.model import ForwardedModel
from inkmill.pipeline.networks.language.tokenizer import TokenChunks
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.weights.layouts import Layout

if TYPE_CHECKING:
    import torch

    from inkmill.pipeline.diffusion.denoiser import Denoiser
    from inkmill.pipeline.diffusion.parts import Parts
    from inkmill.pipeline.weights.stored import Weights


_OPERATIONS_PER_SECOND = 1000e12  # It runs in int8, in which an H100 sustains this, attention included.
_VAE_OPERATIONS_PER_SECOND = 500e12
_REASONING_TOKENS = 2048
_DISTILLED_STEPS = 8
_FORWARDED_FIELDS = {
    *ImageRequest.model_fields,
    *("resolution", "draw_size", "guidance_scale", "bot_task", "use_system_prompt", "system_prompt"),
    *("output", "history", "max_tokens"),
}
# The fields of other picture models that this one lacks, and why.
_REFUSED = {
    "loras": "HunyuanImage takes no LoRA",
    "true_cfg_scale": "this model calls it guidance_scale",
    "negative_prompt": "this model's guidance has no prompt",
    "rewrite": "this model calls it bot_task",
}


class HunyuanArchitecture(Architecture):
    description = (
        "HunyuanImage-3.0 reasons, then draws or edits. It also answers in words, about pictures too. "
        "Its licence excludes the EU, the UK and South Korea, for its outputs too, and asks that public "
        "outputs be labelled as generated. No one has seen this engine draw with the published weights."
    )
    references = range(4)
    writes = True
    token_cost = 0.005
    limits = Limits()

    def __init__(self, checkpoint: Checkpoint, is_readable: bool = True) -> None:
        """A checkpoint that is not readable is taken for the published one that its name suggests."""
        super().__init__(checkpoint)
        self.config = ModelConfig()
        self.generation = GenerationConfig()
        if is_readable:
            self.config = checkpoint.read("config.json", ModelConfig)
            self.generation = checkpoint.read("generation_config.json", GenerationConfig)
        elif "distil" in checkpoint.source.lower():
            self.config = ModelConfig(cfg_distilled=True, use_meanflow=True)
            self.generation = GenerationConfig(diff_infer_steps=_DISTILLED_STEPS)
        self.scheduler = SchedulerConfig(shift=self.generation.flow_shift)
        self.defaults = Defaults(
            resolution=self.config.image_base_size, num_inference_steps=self.generation.diff_infer_steps
        )

    @cached_property
    def template(self) -> Template:
        return Template(self.checkpoint, self.config, self.generation)

    def layouts(self) -> Mapping[str, Layout]:
        """No LoRA finds a layer here."""
        return {}

    def grid_size(self, size: Size) -> Size:
        if not size.pixels:  # The model will choose, and no choice has more tokens than this.
            size = Size(1, 1)
        return self.config.nearest(size)

    def reference_size(self, request: Request, shape: Size) -> Size:
        return self.config.nearest(shape)

    def delivered_size(self, request: Request, drawn: Size, shapes: Sequence[Size]) -> tuple[Size, bool]:
        """An edit that is drawn in a reference's shape comes back at that reference's size."""
        alike = [shape for shape in shapes if self.config.nearest(shape) == drawn]
        if alike and request.exact_size:
            return within(alike[0], self.limits), True
        return drawn, False

    def branch_prompts(self, request: Request, prompt: str) -> dict[str, str]:
        """The model reads its own rewrite after the prompt, and not in its place."""
        if request.output == "text":
            return {}
        if request.guided and not self.config.cfg_distilled:
            return {"prompt": request.prompt, "guidance_scale": ""}
        return {"prompt": request.prompt}

    def revised_prompt(self, request: Request, written: str) -> str | None:
        _, opened, rewrite = written.rpartition("<recaption>")
        return rewrite.removesuffix("</recaption>").strip() if opened else None

    def tokenize(self, prompt: str, references: Sequence[Size], param: str) -> TokenChunks:
        ids = self.template.text(prompt)
        self._check_length(len(ids), references, param)
        return [tuple(ids)]

    def tokenize_chat(self, request: Request, references: Sequence[Size]) -> TokenChunks:
        assert isinstance(request, HunyuanImageInput)
        template = self.template
        chunks = [
            template.system(request),
            tuple(template.lead(request)),
            tuple(template.text(request.prompt)),
        ]
        self._check_length(sum(map(len, chunks)), references, "input.prompt")
        return chunks

    def surely_fits(self, request: Request, references: Sequence[Size]) -> bool:
        texts = (request.prompt, request.system_prompt or "", *(turn.content for turn in request.history))
        return 2 * sum(len(text.encode()) for text in texts) < self._room(references)

    def pass_cost(self, size: Size, references: Sequence[Size]) -> float:
        seen = 1 + sum(map(self.reference_rows, references)) / size.tokens / 5
        return 2 * self.config.active_parameters * size.tokens * seen / _OPERATIONS_PER_SECOND

    def condition_cost(self, references: Sequence[Size], branches: int) -> float:
        read = sum(map(self.reference_rows, references)) + 256 * branches
        encoding = sum(self.decode_cost(size) for size in references)
        return 2 * self.config.active_parameters * read / _OPERATIONS_PER_SECOND + encoding

    def decode_cost(self, size: Size) -> float:
        return self.config.vae.decoding_operations(size) / _VAE_OPERATIONS_PER_SECOND

    def price(self, request: Request, size: Size, references: Sequence[Size]) -> Costs:
        if self.config.cfg_distilled:
            request = request.model_copy(update={"guidance_scale": 1})
        return super().price(request, size, references)

    def reference_rows(self, size: Size) -> int:
        return size.tokens + self.config.vit_processor.max_num_patches + 6

    def least_memory_bytes(self, options: EngineOptions) -> int:
        """With `--offload` it does with less, but takes all that there is."""
        return Budget(self.config, options).whole_bytes

    def check_fit(self, options: EngineOptions) -> None:
        if options.precision == "fp8":
            raise SetupError("--precision is fp8, but HunyuanImage runs in bf16, int8 or fp32.")
        flags = ("encoder_precision", "transformer", "text_encoder", "vae")
        given = [name for name in flags if getattr(options, name)]
        if options.prefix_fp8 != "none":
            given.append("prefix_fp8")
        if given:
            raise SetupError(f"--{given[0].replace('_', '-')} is not for HunyuanImage, which is one network.")
        if gpu := chosen_gpu(options.device):
            Budget(self.config, options).check(gpu, self.checkpoint.source)

    def open_weights(
        self, options: EngineOptions, component: str, device: "torch.device", dtype: "torch.dtype"
    ) -> "Weights":
        from inkmill.pipeline.families.hunyuan_image.loading import open_part

        return open_part(self.checkpoint, options, component, device, dtype)

    def load(self, parts: "Parts") -> "Denoiser[Any]":
        from inkmill.pipeline.families.hunyuan_image.denoiser import HunyuanDenoiser

        return HunyuanDenoiser(self.config, self.generation, self.template, parts)

    def _room(self, references: Sequence[Size]) -> int:
        """The positions that pictures leave for text."""
        output = self.grid_size(Size(1, 1)).tokens
        return self.config.max_position_embeddings - output - sum(map(self.reference_rows, references))

    def _check_length(self, tokens: int, references: Sequence[Size], param: str) -> None:
        if tokens > (room := self._room(references)):
            message = (
                f"{param} makes the conversation {tokens:,} tokens, but the model has room for {room:,}."
            )
            raise InputError(message, param=param, code="prompt_too_long")


class HunyuanImage(PictureModel):
    """Its workers may run it natively or forward it, so an API must open it without the checkpoint."""

    family = "hunyuan-image-3.0"
    request_type = HunyuanImageInput
    native_fields = frozenset(HunyuanImageInput.model_fields.keys() - _FORWARDED_FIELDS)
    architecture: HunyuanArchitecture

    def open_architecture(self, source: str, revision: str | None) -> HunyuanArchitecture:
        try:
            return HunyuanArchitecture(Checkpoint.locate(source, revision))
        except SetupError as error:  # An upstream may still serve it. A native worker fails with this error.
            self.unreadable = error
            return HunyuanArchitecture(Checkpoint(source, Path(source).expanduser()), is_readable=False)

    def bounds(self) -> dict[str, Any]:
        generation = self.architecture.generation
        self.architecture.limits = self.limits
        most_steps = min(self.limits.max_steps, MOST_STEPS)
        return (
            super().bounds()
            | dict.fromkeys([*_REFUSED, "terminal_shift"], UNAVAILABLE)
            | {
                "num_inference_steps": Field(min(generation.diff_infer_steps, most_steps), le=most_steps),
                "guidance_scale": Field(generation.diff_guidance_scale),
                "bot_task": Field(generation.task),
                "resolution": Field(
                    self.architecture.config.image_base_size,
                    ge=self.architecture.least_resolution,
                    description="The side of the square whose area `aspect_ratio` has. It sets only the "
                    "size that is delivered.",
                ),
            }
        )

    def check(self, request: Request) -> None:
        assert isinstance(request, HunyuanImageInput)
        for name, reason in _REFUSED.items():
            if getattr(request, name) != Request.model_fields[name].default:
                raise refusal(request, name, reason)
        if request.use_system_prompt == "custom" and request.system_prompt is None:
            raise refusal(request, "use_system_prompt", "that needs input.system_prompt")
        if request.use_system_prompt not in (None, "custom") and request.system_prompt is not None:
            raise refusal(request, "use_system_prompt", 'with input.system_prompt it should be "custom"')
        if self.limits.no_writing and request.output == "image" and request.writes:
            raise refusal(request, "bot_task", 'the operator has switched writing off. Give "vanilla"')
        super().check(request)

    def sized(self, request: Request, shapes: Sequence[Size]) -> Request:
        request = request.model_copy(update={"draw_size": None})
        if not request.is_masked and request.init_image is None and asked_size(request) == (None, None):
            return request
        sized = super().sized(request, shapes)
        if sized.draw_size:  # The edit keeps its reference's shape, so the two are on one grid.
            shape = shapes[shaping_picture(self.architecture, request)]
            return sized.model_copy(update={"draw_size": str(self.architecture.config.nearest(shape))})
        return sized

    def plan(self, parsed: Request, attachments: Sequence[Attachment]) -> Plan:
        assert isinstance(parsed, HunyuanImageInput)
        filled: dict[str, JsonValue] = {}
        if parsed.system_prompt and parsed.output == "image":
            filled["use_system_prompt"] = "custom"
        if parsed.output == "image" and parsed.writes and "max_tokens" not in parsed.model_fields_set:
            filled["max_tokens"] = _REASONING_TOKENS
        plan = super().plan(parsed.model_copy(update=filled), attachments)
        if parsed.output == "text":
            return plan
        return replace(plan, warnings=_with_idle_sizes(parsed, plan))

    def is_native_only(self, filled: Mapping[str, JsonValue]) -> bool:
        """vLLM-Omni edits only after it has written, and takes sampling fields only for a text answer."""
        if filled["output"] == "text":
            return super().is_native_only({**filled, **dict.fromkeys(SAMPLING_FIELDS)})
        bare_edit = filled["images"] and filled["bot_task"] == "vanilla"
        return bool(bare_edit) or super().is_native_only(filled)

    def check_tokenizer(self) -> None:
        if self.unreadable:
            raise self.unreadable
        super().check_tokenizer()

    def try_kernels(self, options: EngineOptions) -> str:
        from inkmill.pipeline.families.hunyuan_image.loading import try_layer

        return try_layer(self.architecture.config, options)

    def forwarded(self) -> ForwardedModel[Any]:
        return ForwardedHunyuanImage(self.source, self.limits, self.architecture.generation)


def _with_idle_sizes(request: Request, plan: Plan) -> list[str]:
    """The plan's warnings. Other models draw at `resolution` and `draw_size`, but this one cannot."""
    idle = request.model_fields_set & {"resolution", "draw_size"}
    fills_a_side = asked_size(request).count(None) == 1 and not request.has_pictures
    if request.aspect_ratio or fills_a_side:
        idle.discard("resolution")
    if request.draw_size == plan.input["draw_size"]:
        idle.discard("draw_size")
    params = tuple(f"input.{name}" for name in sorted(idle))
    others = [warning for warning in plan.warnings if not warning.startswith(params)]
    return others + [f"{param} has no effect, since this model draws only its own sizes." for param in params]
