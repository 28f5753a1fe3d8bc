"""The one declaration of a job's `input`. It drives validation, OpenAPI, the client and the console."""

import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field, create_model, field_validator
from pydantic.fields import FieldInfo

from inkmill.pipeline.declared import LONG_TEXT, Declaration, ImageLink, Turn
from inkmill.pipeline.families.qwen_image_21.config import SLOT_PIXELS, Config
from inkmill.pipeline.family import Limits
from inkmill.pipeline.pictures.sizes import NATIVE_RATIOS

MAX_RESOLUTION = 2048
_RATIO = re.compile(r"\s*([0-9]{1,5}(?:\.[0-9]{1,3})?)\s*[:/xX]\s*([0-9]{1,5}(?:\.[0-9]{1,3})?)\s*")
WRITING_FIELDS = ("rewrite", "output", "system_prompt", "history", "max_tokens")


class Lora(Declaration):
    name: str = Field(min_length=1, max_length=200, description="One of the names on the model's card.")
    scale: float = Field(1.0, ge=-10, le=10, description="Its strength.")


class Request(Declaration):
    """Text to image, or an edit when there are reference images. It can also answer in words."""

    prompt: str = Field(
        description="What to draw, or how to change the references. It may be empty.",
        json_schema_extra=LONG_TEXT,
    )
    images: list[ImageLink] = Field(
        [], description="Reference images: data URLs, base64, http(s) URLs, `job:ID` or `job:ID/INDEX`."
    )
    mask: ImageLink | None = Field(
        None,
        description="Where the first reference may change: white, or alpha 0. The output keeps its size.",
        json_schema_extra={"x-mask-of": "images"},
    )
    width: int | None = Field(
        None, ge=SLOT_PIXELS, description="Floored to a multiple of 32. By default `resolution` sets it."
    )
    height: int | None = Field(None, ge=SLOT_PIXELS, description="Like `width`.")
    size: str | None = Field(
        None,
        description="`width` and `height` together, as WxH.",
        examples=["1024x768"],
        json_schema_extra={"x-alias": True},
    )
    n: int = Field(1, ge=1, title="Count", description="How many images to make.")
    aspect_ratio: str | None = Field(
        None,
        description="A shape with the area of `resolution`, in place of a size.",
        examples=list(NATIVE_RATIOS),
    )
    num_inference_steps: int = Field(40, ge=1, description="More steps take longer and add detail.")
    seed: int | None = Field(
        None, ge=0, lt=2**63, description="Drawn at random if left out. Image i uses `seed + i`."
    )
    resolution: int = Field(
        1024,
        le=MAX_RESOLUTION,
        description="The side of the square whose area the references, and a default size, are scaled to.",
    )
    negative_prompt: str | None = Field(
        None,
        description="What to steer away from. It turns guidance on, which doubles the cost.",
        json_schema_extra=LONG_TEXT,
    )
    true_cfg_scale: float = Field(
        4.0, ge=0, le=100, description="The strength of guidance. It needs a negative prompt and more than 1."
    )
    output_format: Literal["png", "webp", "jpeg"] = Field("png", description="JPEG is composited on white.")
    background: Literal["auto", "transparent", "opaque"] = Field(
        "auto", description="`transparent` asks in the model's own words, and `opaque` composites on white."
    )
    loras: list[Lora] = Field(
        [], max_length=4, title="LoRAs", description="Adapters to apply, each a name and a scale."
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
    step_cache: float = Field(
        0.0,
        ge=0,
        le=1,
        description="Lossy: skip steps while the prediction has drifted by less than this share. 0 is exact.",
    )

    @property
    def guided(self) -> bool:
        return self.negative_prompt is not None and self.true_cfg_scale > 1

    @property
    def prompts(self) -> dict[str, str]:
        """The text of each guidance branch, by its field's name. A text answer has none."""
        if self.output == "text":
            return {}
        negative = {"negative_prompt": self.negative_prompt or ""} if self.guided else {}
        return {"prompt": self.prompt} | negative

    @property
    def writes(self) -> bool:
        return self.output == "text" or self.rewrite is not None

    @field_validator("aspect_ratio")
    @classmethod
    def _ratio_is_two_numbers(cls, value: str) -> str:
        parse_ratio(value)
        return value


def parse_ratio(text: str) -> Fraction:
    """Width over height."""
    if not (match := _RATIO.fullmatch(text)) or not float(match[1]) * float(match[2]):
        raise ValueError('should be two numbers above 0, such as "16:9"')
    return Fraction(match[1]) / Fraction(match[2])


def declare(config: Config, limits: Limits, unavailable: Iterable[str]) -> type[Request]:
    """`Request` with one checkpoint's defaults and one operator's limits. Forms hide what is unavailable."""
    steps = len(config.sample_sigmas) if config.sample_sigmas else config.defaults.num_inference_steps
    narrowed = {
        "prompt": Field(max_length=limits.max_prompt_characters, examples=list(config.examples) or None),
        "images": Field(max_length=limits.max_images),
        "resolution": Field(
            max(config.defaults.resolution, config.least_resolution), ge=config.least_resolution
        ),
        "num_inference_steps": Field(min(steps, limits.max_steps), le=limits.max_steps),
        "n": Field(le=limits.max_n),
        "negative_prompt": Field(max_length=limits.max_prompt_characters),
        "true_cfg_scale": Field(config.defaults.true_cfg_scale),
    }
    narrowed |= {name: Field(json_schema_extra={"x-unavailable": True}) for name in unavailable}
    fields: dict[str, Any] = {
        name: _narrow(Request.model_fields[name], bounds) for name, bounds in narrowed.items()
    }
    return create_model("QwenImageInput", __base__=Request, __doc__=Request.__doc__, **fields)


def _narrow(field: FieldInfo, bounds: Any) -> Any:
    return Annotated[field.annotation, field, bounds]
