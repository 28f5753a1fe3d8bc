"""A native picture model as the API sees it: checks a request, fills in its defaults and prices it."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from PIL import Image
from pydantic import Field, JsonValue

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.declared import DeclaredModel
from inkmill.pipeline.device import preflight
from inkmill.pipeline.device.gpus import wake
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.fields import WRITING_FIELDS, Request
from inkmill.pipeline.diffusion.request import checks
from inkmill.pipeline.diffusion.request.calibration_store import Calibrations
from inkmill.pipeline.diffusion.request.computed_steps import check_steps, choose_steps
from inkmill.pipeline.diffusion.request.sizing import (
    asked_size,
    drawn_size,
    picture_param,
    reference_size,
    with_sizes,
)
from inkmill.pipeline.engine import Engine, EngineOptions
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.family import Attachment, Limits, LoraStore, Plan
from inkmill.pipeline.lora.library import LoraLibrary
from inkmill.pipeline.pictures import masks
from inkmill.pipeline.pictures.extending import canvas_size
from inkmill.pipeline.pictures.read import Picture, read_picture
from inkmill.pipeline.pictures.seeds import with_reference_seeds
from inkmill.pipeline.pictures.sizes import MAX_ASPECT, Size
from inkmill.pipeline.weights.digests import file_digests
from inkmill.pipeline.weights.headers import Header

if TYPE_CHECKING:
    from inkmill.pipeline.diffusion.parts import Opener

_USUAL_STRENGTH = 0.6  # as in diffusers
UNAVAILABLE = Field(json_schema_extra={"x-unavailable": True})  # Forms and help texts hide such a field.


class PictureModel(DeclaredModel[Request]):
    """One checkpoint of a family that runs on the diffusion engine. A subclass names its `Architecture`."""

    architecture_type: ClassVar[type[Architecture]]
    request_type: type[Request] = Request
    file_fields: ClassVar[Sequence[str]] = ("images", "init_image", "mask")
    calibrations: Calibrations | None = None
    unreadable: SetupError | None = None  # why its family's published configuration stands in for its own

    def __init__(
        self,
        source: str,
        revision: str | None = None,
        limits: Limits | None = None,
        loras: LoraStore | None = None,
    ) -> None:
        self.architecture = self.open_architecture(source, revision)
        self.description = self.architecture.description
        self._loras = loras
        super().__init__(source, revision, limits, loras)
        self._library = LoraLibrary(loras, self.architecture.layouts(), self.input_type)

    def open_architecture(self, source: str, revision: str | None) -> Architecture:
        return self.architecture_type(Checkpoint.locate(source, revision))

    def bounds(self) -> dict[str, Any]:
        architecture = self.architecture
        defaults = architecture.defaults
        limits = self.limits
        steps = len(architecture.sample_sigmas or ()) or defaults.num_inference_steps
        least = architecture.least_resolution
        bounds = super().bounds() | {
            "prompt": Field(
                max_length=limits.max_prompt_characters, examples=list(architecture.examples) or None
            ),
            "images": Field(max_length=min(limits.max_images, max(architecture.references))),
            "resolution": Field(max(defaults.resolution, least), ge=least),
            "num_inference_steps": Field(min(steps, limits.max_steps), le=limits.max_steps),
            "sigmas": Field(max_length=limits.max_steps),
            "true_cfg_scale": Field(defaults.true_cfg_scale),
        }
        unavailable = [] if self._writes else list(WRITING_FIELDS)
        if not self._loras:
            unavailable.append("loras")
        if not architecture.alpha:
            unavailable.append("background")
        if not max(architecture.references):
            unavailable += ["images", "reference_seeds"]
        return bounds | dict.fromkeys(unavailable, UNAVAILABLE)

    def features(self) -> dict[str, JsonValue]:
        features: dict[str, JsonValue] = {"writes": self._writes}
        if self.architecture.layouts():
            features["loras"] = [*self._library.names()]
        return features

    def check_lora(self, header: Header) -> None:
        if not self.architecture.layouts():
            raise ValueError(f"{self.family} takes no LoRA")
        self._library.check_fit(header)

    def check(self, request: Request) -> None:
        checks.refuse_contradictions(request, self.architecture)
        checks.check_writing(request, self.architecture, self.limits)
        if None not in asked_size(request) or not request.has_pictures:
            self.sized(request, [])

    def sized(self, request: Request, shapes: Sequence[Size]) -> Request:
        """Fill in `width`, `height` and `draw_size`, given the pictures' own sizes. Raises InputError."""
        return with_sizes(self.architecture, request, shapes, self.limits)

    def steps(self, request: Request) -> int:
        return len(request.sigmas or self.architecture.sample_sigmas or ()) or request.num_inference_steps

    def cost(self, request: Request, references: Sequence[Size] = (), slowdown: int = 1) -> float:
        """One output's cost, at the request's final size and steps. It has its share of the job's setup."""
        size = drawn_size(self.architecture, request)
        costs = self.architecture.price(request, size, references)
        if request.output == "image":
            costs = costs._replace(step=costs.step * slowdown)
        return costs.total(request.n) / request.n

    def plan(self, parsed: Request, attachments: Sequence[Attachment]) -> Plan:
        slowdown = 1
        if parsed.loras:  # They may bring defaults of their own.
            request, slowdown = self._library.apply(parsed.model_dump(mode="json", exclude_unset=True))
            parsed = self.parse(request)
        architecture = self.architecture
        steps = self.steps(parsed)
        check_steps(parsed, steps)

        warnings: list[str] = []
        count = len(parsed.images)
        pictures = attachments[: count + (parsed.init_image is not None)]
        shapes = []
        seeds = []
        for index, file in enumerate(pictures):  # One at a time, since a decoded picture may be very large.
            picture = self._read_reference(file, picture_param(parsed, index), warnings)
            shapes.append(Size(*picture.image.size))
            seeds.append(picture.seed if file.seed is None else file.seed)
            if index == 0 and parsed.mask is not None:
                parsed = self._with_mask_read(parsed, attachments[-1], picture.image, warnings)
            if index == 0 and parsed.mask_mode == "cutout":
                masks.cutout_mask(picture.image)
        if parsed.extend is not None:
            parsed, shapes[0] = self._extended(parsed, shapes[0], warnings)
        if parsed.is_masked and parsed.init_image is not None:
            checks.check_start_fits(shapes[-1], shapes[0])
        sized = self.sized(with_reference_seeds(parsed, seeds[:count]), shapes)
        references = [reference_size(architecture, sized, index, shapes[index]) for index in range(count)]
        if references and parsed.is_masked and architecture.takes_mask_hint:
            references.append(references[0])
        checks.check_prompts(parsed, architecture, references)
        warnings += checks.warn(parsed, architecture, sized, shapes, steps)

        final = sized.model_copy(update={"num_inference_steps": steps, "strength": _strength(parsed)})
        size = drawn_size(architecture, final)
        computed = choose_steps(architecture, final, size, self.calibrations, warnings)
        final = final.model_copy(update={"steps_computed": computed})
        filled = final.model_dump(mode="json", exclude={"size", "aspect_ratio"})
        filled["images"] = [file.label for file in pictures[:count]]
        filled["init_image"] = None if parsed.init_image is None else pictures[-1].label
        filled["mask"] = None if parsed.mask is None else attachments[-1].label
        steps -= final.first_step
        if parsed.output == "text":
            steps = parsed.max_tokens
        return self.seeded_plan(filled, warnings, steps, parsed.n * self.cost(final, references, slowdown))

    def check_tokenizer(self) -> None:
        self.architecture.tokenize("a", [], "input.prompt")

    def check_device(self, options: EngineOptions) -> None:
        preflight.check_machine(options)
        self.check_tokenizer()
        self.architecture.check_fit(options)

    def load(self, options: EngineOptions, open_weights: "Opener | None" = None) -> Engine:
        """`open_weights` stands in for the checkpoint's files, as a benchmark's random weights do."""
        self.check_device(options)
        # These two go on in the background while torch is imported.
        file_digests(options)
        wake(options.device)
        from inkmill.pipeline.diffusion.runtime.loading import load_engine
        from inkmill.pipeline.diffusion.runtime.ranks import Leader

        load = partial(load_engine, self.architecture, self.request_type, open_weights=open_weights)
        if options.gpus > 1:
            return Leader(load, options, self._loras)
        return load(options, self._loras)

    def note_weights(self) -> None:
        """Tell the APIs which weights this worker has loaded, so that they use no others' calibrations."""
        if self.calibrations:
            self.calibrations.note_loaded(self.architecture.checkpoint)

    @property
    def _writes(self) -> bool:
        return self.architecture.writes and not self.limits.no_writing

    def _read(self, file: Attachment, param: str, warnings: list[str]) -> Picture:
        limits = self.limits
        picture = read_picture(
            file.data, param, max_bytes=limits.max_image_bytes, max_pixels=limits.max_image_pixels
        )
        warnings += picture.warnings
        return picture

    def _read_reference(self, file: Attachment, param: str, warnings: list[str]) -> Picture:
        picture = self._read(file, param, warnings)
        shape = Size(*picture.image.size)
        if max(shape) > MAX_ASPECT * min(shape):
            raise InputError(
                f"{param} is {shape}, but its long side may be at most {MAX_ASPECT} times its short one.",
                param=param,
            )
        return picture

    def _extended(self, request: Request, shape: Size, warnings: list[str]) -> tuple[Request, Size]:
        """A picture that needs no extending still succeeds, so that a whole folder can be sent."""
        assert request.extend is not None
        canvas = canvas_size(shape, request.extend, self.limits.max_image_pixels)
        if canvas == shape and request.mask is None and request.mask_mode != "cutout":
            warnings.append(f"input.extend adds nothing to a picture of {shape}, so it comes back as it is.")
            request = request.model_copy(update={"steps_computed": [0], "step_cache": 0.0})
        return request, canvas

    def _with_mask_read(
        self, request: Request, file: Attachment, picture: Image.Image, warnings: list[str]
    ) -> Request:
        """Check the mask, and write its reading into `mask_mode`."""
        image = self._read(file, masks.PARAM, warnings).image
        assert request.mask_mode != "cutout"
        reading = masks.read_mask(image, picture, request.mask_mode, warnings).reading
        return request.model_copy(update={"mask_mode": reading})


def _strength(request: Request) -> float | None:
    if request.init_image is None:
        return None
    starts_blank = request.extend is not None or request.mask_mode == "cutout"
    return request.strength or (1.0 if starts_blank else _USUAL_STRENGTH)
