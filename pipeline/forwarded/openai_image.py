"""Any OpenAI-compatible image server. What a job leaves out is not sent, so the server's defaults hold."""

from pydantic import Field

from inkmill.pipeline.declared import LONG_TEXT
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.forwarded.images import ImageModel, ImageRequest, true_guidance
from inkmill.pipeline.forwarded.model import Errand


class OpenAIImageInput(ImageRequest):
    """Text to image, or an edit when there are reference images."""

    negative_prompt: str | None = Field(
        None, description="What to steer away from.", json_schema_extra=LONG_TEXT
    )
    guidance_scale: float | None = Field(None, ge=0, le=20, description="The strength of guidance.")
    true_cfg_scale: float | None = Field(
        None, ge=0, le=20, description="The strength of the negative prompt, for models that tell it apart."
    )


class OpenAIImage(ImageModel[OpenAIImageInput]):
    family = "openai-image"
    description = "Makes and edits pictures on an OpenAI-compatible server."
    request_type = OpenAIImageInput
    takes_alpha = True

    async def make(self, request: OpenAIImageInput, errand: Errand) -> Artifact:
        guidance = true_guidance(request.true_cfg_scale, request.negative_prompt)
        return await self.draw(request, errand, guidance | {"guidance_scale": request.guidance_scale})
