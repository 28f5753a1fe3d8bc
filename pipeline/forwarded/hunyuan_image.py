"""HunyuanImage-3.0-Instruct on vLLM-Omni: a language stage that reasons or answers, then one that draws."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field, JsonValue

from inkmill.pipeline.declared import LONG_TEXT, Turn, idle, refusal
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.forwarded.chat import answer
from inkmill.pipeline.forwarded.images import ImageModel, ImageRequest
from inkmill.pipeline.forwarded.model import Errand
from inkmill.pipeline.pictures.inline import data_url

_FOR_PICTURES = ("width", "height", "guidance_scale", "bot_task", "use_system_prompt", "output_format")
_TOKEN_SECONDS = 0.005  # A rough cost for each token of a text answer.


class HunyuanImageInput(ImageRequest):
    """Text to image, or an edit when there are references. With `output: "text"`, an answer in words."""

    num_inference_steps: int = Field(50, ge=1, description="More steps take longer and add detail.")
    guidance_scale: float = Field(
        2.5, ge=0, le=20, description="The strength of guidance. 1 or less is none."
    )
    bot_task: Literal["think", "recaption", "think_recaption", "vanilla"] = Field(
        "think",
        description="Whether it reasons, rewrites the prompt or does both first. `vanilla` only draws.",
    )
    use_system_prompt: (
        Literal["en_unified", "en_recaption", "en_think_recaption", "en_vanilla", "dynamic", "custom"] | None
    ) = Field(None, description="One of the model's own system prompts. By default `bot_task` chooses.")
    system_prompt: str | None = Field(
        None,
        min_length=1,
        description="Instructions of your own, in place of those.",
        json_schema_extra=LONG_TEXT,
    )
    output: Literal["image", "text"] = Field("image", description="`text` answers the prompt in words.")
    history: list[Turn] = Field([], description="The conversation before the prompt, for a text answer.")
    max_tokens: int = Field(1024, ge=1, le=8192, description="The most that a text answer may write.")


class HunyuanImage(ImageModel[HunyuanImageInput]):
    family = "hunyuan-image-3.0"
    description = (
        "HunyuanImage-3.0 reasons, then draws or edits. It also answers in words, about pictures too."
    )
    request_type = HunyuanImageInput
    most_images = 3
    step_seconds = 0.3

    def check(self, request: HunyuanImageInput) -> None:
        super().check(request)
        if request.output == "image" and request.bot_task == "vanilla" and request.images:
            raise refusal(request, "bot_task", "an edit needs think, recaption or think_recaption")
        if request.use_system_prompt == "custom" and request.system_prompt is None:
            raise refusal(request, "use_system_prompt", "that needs input.system_prompt")
        if request.use_system_prompt not in (None, "custom") and request.system_prompt is not None:
            raise refusal(request, "use_system_prompt", 'with input.system_prompt it should be "custom"')
        said = sum(len(turn.content) for turn in request.history)
        limit = self.limits.max_prompt_characters
        if said > limit:
            message = f"input.history has {said:,} characters, but may have at most {limit:,}."
            raise InputError(message, param="input.history")

    def fill_in(
        self, request: HunyuanImageInput, shapes: Sequence[tuple[int, int]], warnings: list[str]
    ) -> HunyuanImageInput:
        if request.output == "text":
            warnings += idle(request, [*_FOR_PICTURES, "num_inference_steps"], "on a text answer")
            return request
        warnings += idle(request, ["history", "max_tokens"], "on a picture")
        if request.system_prompt:
            return request.model_copy(update={"use_system_prompt": "custom"})
        return request

    def cost(self, request: HunyuanImageInput) -> float:
        return request.max_tokens * _TOKEN_SECONDS if request.output == "text" else super().cost(request)

    def steps(self, request: HunyuanImageInput) -> int:
        return 1 if request.output == "text" else request.num_inference_steps

    async def make(self, request: HunyuanImageInput, errand: Errand) -> Artifact:
        if request.output == "text":
            # Without this list the server looks for a "comprehension stage", and Hunyuan's layouts have none.
            # With it, the request's own limit and seed are ignored, and so is the layout's temperature.
            sampling: JsonValue = {"max_tokens": request.max_tokens, "seed": errand.seed, "temperature": 0}
            messages = _messages(request, errand.files)
            return await answer(errand, messages, request.max_tokens, sampling_params_list=[sampling])
        fields = request.model_dump(include={"bot_task", "system_prompt"})
        fields["guidance_scale"] = max(request.guidance_scale, 1)  # The server would take 0 for its default.
        if errand.files:  # Only the edit route streams, and it has its own name for use_system_prompt.
            fields |= {"sys_type": request.use_system_prompt, "stream": True}
        else:
            fields |= {"use_system_prompt": request.use_system_prompt}
        picture = await self.draw(request, errand, fields)
        # With `recaption` the opening tag ends the model's prompt, so it may be missing from what it wrote.
        written, closed, _ = str(picture.details.get("reasoning", "")).partition("</recaption>")
        if not closed:
            return picture
        revised_prompt = written.rpartition("<recaption>")[2].strip()
        return replace(picture, details={**picture.details, "revised_prompt": revised_prompt})


def _messages(request: HunyuanImageInput, pictures: Sequence[bytes]) -> list[JsonValue]:
    parts: list[JsonValue] = [
        {"type": "image_url", "image_url": {"url": data_url(picture, "image/png")}} for picture in pictures
    ]
    system: list[JsonValue] = []
    if request.system_prompt:
        system.append({"role": "system", "content": request.system_prompt})
    question: JsonValue = {"role": "user", "content": [*parts, {"type": "text", "text": request.prompt}]}
    return [*system, *(turn.model_dump() for turn in request.history), question]
