"""Qwen-Image-2.1 as the API sees it: checks a request, fills in its defaults and prices it."""

import difflib
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property

from PIL import Image
from pydantic import JsonValue

from inkmill.pipeline.checkpoint import SANDBOX, Checkpoint
from inkmill.pipeline.device import chosen_gpu, gib
from inkmill.pipeline.diffusion import advice, cost, wording
from inkmill.pipeline.diffusion.request import WRITING_FIELDS, Request, declare
from inkmill.pipeline.diffusion.sizing import asked_size, generated_size
from inkmill.pipeline.engine import Engine, EngineOptions
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.families.qwen_image_21.config import MAX_POSITIONS, Config
from inkmill.pipeline.family import Attachment, Limits, Link, LoraStore, Plan
from inkmill.pipeline.networks.qwen_vl.template import Template, check_positions
from inkmill.pipeline.pictures import masks
from inkmill.pipeline.pictures.read import read_picture
from inkmill.pipeline.pictures.sizes import MAX_ASPECT, Size, fit
from inkmill.pipeline.validation import shown, validate

_TOKENIZER = "processor/tokenizer.json"


class QwenImage:
    family = "qwen-image-2.1"

    def __init__(self, checkpoint: Checkpoint, limits: Limits, loras: LoraStore | None = None) -> None:
        self.checkpoint, self.limits, self._loras = checkpoint, limits, loras
        self.config = Config.read(checkpoint)
        self.description = self.config.description
        self._writes = self.config.writes and not limits.no_writing
        unavailable = [*(() if self._writes else WRITING_FIELDS), *(() if loras else ["loras"])]
        self.input_type = declare(self.config, limits, unavailable)

    def features(self) -> dict[str, JsonValue]:
        return {"writes": self._writes, "loras": [*sorted(self._loras.versions())] if self._loras else []}

    def links(self, request: Mapping[str, JsonValue]) -> list[Link]:
        parsed = validate(self.input_type, request, under="input")
        advice.refuse_contradictions(parsed)
        self._check_writing(parsed)
        if None not in asked_size(parsed) or not parsed.images:
            generated_size(parsed, [], self.limits)
        links = [Link(f"input.images[{index}]", source) for index, source in enumerate(parsed.images)]
        return links if parsed.mask is None else [*links, Link(masks.PARAM, parsed.mask)]

    def plan(self, request: Mapping[str, JsonValue], attachments: Sequence[Attachment]) -> Plan:
        parsed = validate(self.input_type, request, under="input")
        self._check_loras(parsed)
        pictures, warnings = attachments[: len(parsed.images)], list[str]()
        shapes = [
            self._shape(file, f"input.images[{index}]", warnings) for index, file in enumerate(pictures)
        ]
        references = [fit(shape, parsed.resolution, self.config.least_reference_pixels) for shape in shapes]
        size = generated_size(parsed, references, self.limits)
        if parsed.mask is not None:
            masks.read_mask(self._read(attachments[-1], masks.PARAM, warnings), shapes[0], warnings)
            references.append(references[0])
        self._check_prompts(parsed, references)

        steps = cost.image_steps(self.config, parsed)
        seed = secrets.randbits(31) if parsed.seed is None else parsed.seed
        warnings += advice.warn(parsed, size, steps)
        warnings += [
            f"input.images[{index}] was made with the seed and size of this edit, which tends to return a "
            "haloed copy of it. Use another seed."
            for index, (picture, shape) in enumerate(zip(pictures, shapes, strict=True))
            if shape == size and picture.seed is not None and seed <= picture.seed < seed + parsed.n
        ]
        filled = parsed.model_dump(exclude={"size", "aspect_ratio"}) | size._asdict()
        filled |= {"images": [file.label for file in pictures], "seed": seed, "num_inference_steps": steps}
        filled["mask"] = None if parsed.mask is None else attachments[-1].label
        price = cost.job_cost(self.config, parsed, size, references, outputs=parsed.n)
        return Plan(
            filled, warnings, parsed.n, parsed.max_tokens if parsed.output == "text" else steps, price
        )

    def check_device(self, options: EngineOptions) -> None:
        if (heads := self.config.transformer.num_attention_heads) % options.gpus:
            degrees = ", ".join(str(degree) for degree in range(1, heads + 1) if not heads % degree)
            raise SetupError(
                f"--gpus is {options.gpus}, but must divide the model's {heads} heads: {degrees}."
            )
        gpu, needed = chosen_gpu(options.device), cost.least_memory_bytes(self.config, options)
        if gpu and gpu.memory_bytes < needed:
            offloaded = cost.least_memory_bytes(self.config, EngineOptions(offload=True))
            fp8 = cost.least_memory_bytes(
                self.config, EngineOptions(precision="fp8", encoder_precision="fp8")
            )
            raise SetupError(
                f"{self.checkpoint.source} needs about {gib(needed)} of GPU memory, and the {gpu.name} has "
                f"{gib(gpu.memory_bytes)}. Use a larger GPU, --offload ({gib(offloaded)}, exact but slower), "
                f"--precision fp8 --encoder-precision fp8 ({gib(fp8)}, lossy), or --model {SANDBOX}."
            )

    def load(self, options: EngineOptions) -> Engine:
        self.check_device(options)
        from inkmill.pipeline.diffusion.loading import load_engine
        from inkmill.pipeline.diffusion.ranks import Leader

        if options.gpus > 1:
            return Leader(self.checkpoint, self.config, options, self._loras)
        return load_engine(self.checkpoint, self.config, options, self._loras)

    def _read(self, file: Attachment, param: str, warnings: list[str]) -> Image.Image:
        limits = self.limits
        picture = read_picture(
            file.data, param, max_bytes=limits.max_image_bytes, max_pixels=limits.max_image_pixels
        )
        warnings += picture.warnings
        return picture.image

    def _shape(self, file: Attachment, param: str, warnings: list[str]) -> Size:
        shape = Size(*self._read(file, param, warnings).size)
        if max(shape) > MAX_ASPECT * min(shape):
            raise InputError(
                f"{param} is {shape}, but its long side may be at most {MAX_ASPECT} times its short one.",
                param=param,
            )
        return shape

    def _check_writing(self, request: Request) -> None:
        if request.writes and not self._writes:
            field = "output" if request.output == "text" else "rewrite"
            why = "the operator has switched writing off" if self.config.writes else "this model cannot write"
            message = f"input.{field} is {shown(getattr(request, field))}, but {why}. Leave it out."
            raise InputError(message, param=f"input.{field}", code="cannot_write")
        said = len(request.system_prompt or "") + sum(len(turn.content) for turn in request.history)
        if said > (limit := self.limits.max_prompt_characters):
            raise InputError(
                f"input.system_prompt and history have {said:,} characters, but may have {limit:,} together.",
                param="input.history" if request.history else "input.system_prompt",
            )

    def _check_loras(self, request: Request) -> None:
        known = self._loras.versions() if self._loras and request.loras else {}
        for index, lora in enumerate(request.loras):
            if lora.name not in known:
                nearest = ", ".join(difflib.get_close_matches(lora.name, known, n=10, cutoff=0))
                offer = f"There is {nearest}." if known else "The operator offers none: see --loras."
                param = f"input.loras[{index}].name"
                message = f"{param} is {shown(lora.name)}, but there is no such LoRA. {offer}"
                raise InputError(message, param=param, code="unknown_lora")

    def _check_prompts(self, request: Request, references: Sequence[Size]) -> None:
        turns = wording.conversation(request) if request.writes else []
        prompts = wording.branch_prompts(request, request.prompt)
        # A token is at least a byte, so most prompts are known to fit without loading the tokenizer.
        texts = [*prompts.values(), *(text for _, text in turns)]
        at_most = sum(len(text.encode()) + 32 for text in texts) + sum(
            32 + size.positions for size in references
        )
        if at_most < MAX_POSITIONS or not (template := self._template):
            return
        for field, prompt in prompts.items():
            check_positions(template.stretches(prompt, len(references)), references, f"input.{field}")
        if turns:
            check_positions(template.chat(turns, len(request.images)), references, "input.prompt")

    @cached_property
    def _template(self) -> Template | None:
        """None if the tokenizer cannot be had without transformers. The worker checks in any case."""
        try:
            self.checkpoint.fetch(_TOKENIZER)
            return Template((self.checkpoint.folder / _TOKENIZER).read_text(encoding="utf-8"))
        except (OSError, SetupError):
            return None
