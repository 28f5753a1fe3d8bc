"""HunyuanImage on vLLM-Omni: a language stage that reasons or answers, and then one that draws."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import JsonValue

from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.families.hunyuan_image.config import GenerationConfig
from inkmill.pipeline.families.hunyuan_image.request import HunyuanImageInput
from inkmill.pipeline.family import Limits
from inkmill.pipeline.forwarded.chat import answer
from inkmill.pipeline.forwarded.images import ImageModel
from inkmill.pipeline.forwarded.model import Errand
from inkmill.pipeline.pictures.inline import data_url


class ForwardedHunyuanImage(ImageModel[HunyuanImageInput]):
    request_type = HunyuanImageInput

    def __init__(self, source: str, limits: Limits, generation: GenerationConfig) -> None:
        super().__init__(source, limits=limits)
        self._generation = generation

    async def make(self, request: HunyuanImageInput, errand: Errand) -> Artifact:
        if request.output == "text":
            # Without this list the server looks for a "comprehension stage", and Hunyuan's layouts have none.
            # With it, the request's own limit and seed are ignored, and so is the layout's temperature.
            temperature, top_k, top_p = request.sampling(self._generation)
            sampling: dict[str, JsonValue] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
            sampling |= {"max_tokens": request.max_tokens, "seed": errand.seed}
            messages = _messages(request, errand.files)
            return await answer(errand, messages, request.max_tokens, sampling_params_list=[sampling])
        fields = request.model_dump(include={"bot_task", "system_prompt"})
        fields["guidance_scale"] = max(request.guidance_scale, 1)  # The server would take 0 for its default.
        if errand.files:  # Only the edit route streams, and it has its own name for use_system_prompt.
            fields |= {"sys_type": request.use_system_prompt, "stream": True}
        else:
            fields |= {"use_system_prompt": request.use_system_prompt}
        picture = await self.draw(request, errand, fields, request.draw_size)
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
