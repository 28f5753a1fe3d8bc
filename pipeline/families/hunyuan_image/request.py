"""HunyuanImage's `input`, which is the same whether a job runs here or on an upstream."""

from typing import ClassVar

from pydantic import Field

from inkmill.pipeline.declared import LONG_TEXT
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.families.hunyuan_image.config import BotTask, GenerationConfig, SystemPrompt
from inkmill.pipeline.networks.language.config import MAX_TOP_K

SAMPLING_FIELDS = ("temperature", "top_p", "top_k")


class HunyuanImageInput(Request):
    """Text to image, or an edit when there are references. With `output: "text"`, an answer in words."""

    read_for_text: ClassVar[frozenset[str]] = (Request.read_for_text - {"resolution"}) | {
        "seed",
        "use_system_prompt",
        *SAMPLING_FIELDS,
    }
    read_for_writing: ClassVar[tuple[str, ...]] = ("max_tokens", *SAMPLING_FIELDS)

    guidance_scale: float = Field(
        2.5, ge=0, le=20, description="The strength of guidance. 1 or less is none."
    )
    bot_task: BotTask = Field(
        "vanilla",
        description="Whether it reasons, rewrites the prompt or does both first. `vanilla` only draws.",
    )
    use_system_prompt: SystemPrompt | None = Field(
        None, description="One of the model's own system prompts. By default a text answer has none."
    )
    system_prompt: str | None = Field(
        None,
        min_length=1,
        description="Instructions of your own, in place of those.",
        json_schema_extra=LONG_TEXT,
    )
    max_tokens: int = Field(
        1024, ge=1, le=8192, description="The most that it may write. For reasoning, the default is 2048."
    )
    temperature: float | None = Field(
        None, ge=0, le=2, description="For its words. 0 takes the likeliest. By default the checkpoint's."
    )
    top_p: float | None = Field(
        None, gt=0, le=1, description="Each token is drawn from the likeliest that have this chance together."
    )
    top_k: int | None = Field(None, ge=1, le=MAX_TOP_K, description="And from at most this many.")

    @property
    def guidance(self) -> float:
        return self.guidance_scale

    @property
    def writes(self) -> bool:
        return self.output == "text" or self.bot_task != "vanilla"

    def sampling(self, usual: GenerationConfig) -> tuple[float, int, float]:
        """Its temperature, top_k and top_p, or the checkpoint's where it gives none."""
        temperature = self.temperature
        if temperature is None:
            temperature = usual.temperature * usual.do_sample
        return temperature, self.top_k or usual.top_k or MAX_TOP_K, self.top_p or usual.top_p
