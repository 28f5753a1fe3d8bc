"""A native picture family's `input`. It drives validation, OpenAPI, the client and the console."""

from fractions import Fraction
from itertools import pairwise
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from inkmill.pipeline.declared import ADDED, LONG_TEXT, ImageLink, Turn
from inkmill.pipeline.lora.fields import Lora
from inkmill.pipeline.pictures.extending import parse_extent
from inkmill.pipeline.pictures.fields import ImageRequest
from inkmill.pipeline.pictures.sizes import NATIVE_RATIOS, Size, parse_ratio, parse_size

MAX_RESOLUTION = 2048
BLANK_PROMPT = " "  # The makers' negative prompt, for a guided job that gives none.
WRITING_FIELDS = ("rewrite", "output", "system_prompt", "history", "max_tokens")


class Request(ImageRequest):
    """Text to image, or an edit when there are reference images. Some models can also answer in words."""

    read_for_text: ClassVar[frozenset[str]] = frozenset(
        {"prompt", "images", "resolution", "output", "system_prompt", "history", "max_tokens", "n"}
    )
    read_for_writing: ClassVar[tuple[str, ...]] = ("system_prompt", "max_tokens")  # and for nothing else

    num_inference_steps: int = Field(40, ge=1, description="More steps take longer and add detail.")
    mask: ImageLink | None = Field(
        None,
        description="Where the first reference, or else `init_image`, may change: white, or alpha 0. The "
        "output keeps its size.",
        json_schema_extra={"x-mask-of": "images"},
    )
    mask_mode: Literal["auto", "white", "clear", "painted", "prefer_clear", "cutout"] = Field(
        "auto",
        description="Which of the mask's pixels mark the change: the bright, the transparent or the opaque. "
        "`auto` refuses a mask with two readings, and `prefer_clear` takes the transparent pixels of one. "
        "`cutout` needs no mask: it draws behind a picture that has transparency.",
        json_schema_extra=ADDED,
    )
    extend: str | None = Field(
        None,
        description="A ratio or a size. The first reference is centred on that canvas, and only the new part "
        "is drawn.",
        examples=["4:5"],
        json_schema_extra={"x-shown-with": ["images", "init_image"]},
    )
    init_image: ImageLink | None = Field(
        None,
        description="A picture to start from, in place of noise. It gives the output's size.",
        json_schema_extra={"x-start": True},
    )
    strength: float | None = Field(
        None,
        gt=0,
        le=1,
        description="How far to go from `init_image`, as the share of the steps that run. By default it is "
        "0.6, or 1 with `extend` or a cut-out.",
        json_schema_extra={"x-shown-with": ["init_image"]},
    )
    aspect_ratio: str | None = Field(
        None,
        description="A shape with the area of `resolution`, in place of a size.",
        examples=list(NATIVE_RATIOS),
    )
    resolution: int = Field(
        1024,
        le=MAX_RESOLUTION,
        description="The side of the square whose area the references, and a default size, are scaled to.",
    )
    draw_size: str | None = Field(
        None,
        description="For an edit that keeps its reference's shape: the WxH at which the model sees that "
        "reference and draws. The result is scaled to `width` and `height`.",
        json_schema_extra=ADDED,
    )
    negative_prompt: str | None = Field(
        None,
        description="What guidance steers away from. It needs a `true_cfg_scale` above 1.",
        json_schema_extra=LONG_TEXT,
    )
    true_cfg_scale: float = Field(
        1.0, ge=0, le=100, description="The strength of guidance. Above 1 it runs, and doubles the cost."
    )
    background: Literal["auto", "transparent", "opaque"] = Field(
        "auto", description="`transparent` asks in the model's own words, and `opaque` composites on white."
    )
    loras: list[Lora] = Field(
        [],
        max_length=4,
        title="LoRAs",
        description="Adapters to apply, each a name and a scale.",
        json_schema_extra={"x-listed-as": "loras"},
    )
    rewrite: Literal["recaption", "think"] | None = Field(
        None, description="Have the model expand the prompt first. With `think` it reasons before it does."
    )
    output: Literal["image", "text"] = Field("image", description="`text` answers the prompt in words.")
    system_prompt: str | None = Field(
        None, description="Instructions for rewriting or answering.", json_schema_extra=LONG_TEXT
    )
    history: list[Turn] = Field([], description="The conversation before the prompt, for a text answer.")
    max_tokens: int = Field(
        1024, ge=1, le=4096, description="The most that a rewrite or an answer may write."
    )
    sigmas: list[float] | None = Field(
        None,
        min_length=1,
        description="The noise level before each step, falling from at most 1. They are then shifted, "
        "unless `shift` is 1. It sets the number of steps.",
        json_schema_extra=ADDED,
    )
    shift: float | None = Field(
        None,
        ge=0.01,
        le=100,
        description="A fixed shift of the schedule, in place of the checkpoint's and of its terminal shift.",
        json_schema_extra=ADDED,
    )
    terminal_shift: bool = Field(
        True,
        description="Whether the schedule is stretched to end at the scheduler's `shift_terminal`.",
        json_schema_extra=ADDED,
    )
    steps_computed: int | list[int] | None = Field(
        None,
        description="Lossy: run the transformer on this many steps, or on those listed, counting from 0. "
        "The rest are forecast.",
        json_schema_extra=ADDED,
    )
    step_cache: float = Field(
        0.0,
        ge=0,
        le=1,
        description="Lossy: skip steps while the prediction has drifted by less than this share. 0 is exact.",
    )

    @property
    def guidance(self) -> float:
        """The scale, whatever the family calls it."""
        return self.true_cfg_scale

    @property
    def guided(self) -> bool:
        return self.guidance > 1

    @property
    def prompts(self) -> dict[str, str]:
        """The text of each guidance branch, by its field's name. A text answer has none."""
        if self.output == "text":
            return {}
        if not self.guided:
            return {"prompt": self.prompt}
        negative = BLANK_PROMPT if self.negative_prompt is None else self.negative_prompt
        return {"prompt": self.prompt, "negative_prompt": negative}

    @property
    def writes(self) -> bool:
        return self.output == "text" or self.rewrite is not None

    @property
    def is_masked(self) -> bool:
        """Whether only a part is drawn: of the first reference, or with none of `init_image`."""
        return self.mask is not None or self.extend is not None or self.mask_mode == "cutout"

    @property
    def has_pictures(self) -> bool:
        return bool(self.images) or self.init_image is not None

    @property
    def first_step(self) -> int:
        """A planned variation leaves out the steps before this one. It rounds as diffusers does."""
        steps = self.num_inference_steps
        return min(int(steps - steps * (self.strength or 1)), steps - 1)

    def trained_size(self, ratio: Fraction) -> Size | None:
        """A family's own size for this ratio at this resolution, if it was trained at one."""
        return None

    @field_validator("aspect_ratio")
    @classmethod
    def _ratio_is_two_numbers(cls, value: str) -> str:
        parse_ratio(value)
        return value

    @field_validator("extend")
    @classmethod
    def _a_ratio_or_a_size(cls, value: str) -> str:
        parse_extent(value)
        return value

    @field_validator("draw_size")
    @classmethod
    def _size_is_two_numbers(cls, value: str) -> str:
        return str(parse_size(value))

    @field_validator("sigmas")
    @classmethod
    def _sigmas_fall(cls, sigmas: list[float]) -> list[float]:
        if sigmas[0] > 1 or sigmas[-1] < 1e-6:
            raise ValueError("each should be above 0 and at most 1. The 0 that ends a schedule is left out")
        if any(earlier - later < 1e-6 for earlier, later in pairwise(sigmas)):
            raise ValueError("each should be lower than the one before")
        return sigmas

    @field_validator("steps_computed", mode="before")
    @classmethod
    def _a_count_or_step_numbers(cls, value: Any) -> Any:
        """Left to pydantic, a wrong value would be described once for each of the two types."""
        numbers = value if isinstance(value, list) else [value]
        if not all(str(number).removesuffix(".0").isdecimal() for number in numbers):
            raise ValueError("should be a count, or a list of step numbers from 0")
        return value
