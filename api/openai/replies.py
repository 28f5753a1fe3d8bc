"""The shapes of what OpenAI's routes answer, for the OpenAPI description."""

from typing import Literal

from pydantic import BaseModel, Field, JsonValue


class _ImageFields(BaseModel):
    model: str
    size: str
    output_format: Literal["png", "webp", "jpeg"]
    job_id: str
    warnings: list[str]
    background: str | None = None


class GeneratedImage(BaseModel, extra="allow"):
    """It has `b64_json` or `url`, as `response_format` asks."""

    b64_json: str | None = None
    url: str | None = None
    seed: int
    revised_prompt: str | None = None


class ImagesReply(_ImageFields):
    created: int
    data: list[GeneratedImage]
    seed: int


class PartialImageEvent(_ImageFields):
    type: Literal["image_generation.partial_image", "image_edit.partial_image"]
    created_at: int
    quality: str
    b64_json: str
    partial_image_index: int


class CompletedImageEvent(_ImageFields, GeneratedImage):
    type: Literal["image_generation.completed", "image_edit.completed"]
    created_at: int
    quality: str
    usage: dict[str, JsonValue]


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl
    index: int | None = None


class ChatMessage(BaseModel):
    role: Literal["assistant"]
    content: str | list[ImagePart]
    images: list[ImagePart] | None = Field(None, description="The pictures, where `content` is text.")
    reasoning_content: str | None = None


class ChatChoice(BaseModel):
    index: int
    message: ChatMessage
    finish_reason: str


class TokenUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: TokenUsage
    job_id: str
    seed: int
    revised_prompt: str | None
    warnings: list[str]


class ChatDelta(BaseModel):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None


class ChatChunkChoice(BaseModel):
    index: int
    delta: ChatDelta
    finish_reason: str | None


class ChatChunk(BaseModel):
    """The last one has `usage` and the fields after it."""

    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChatChunkChoice]
    usage: TokenUsage | None = None
    job_id: str | None = None
    seed: int | None = None
    revised_prompt: str | None = None
    warnings: list[str] | None = None


class SpeechDeltaEvent(BaseModel):
    type: Literal["speech.audio.delta"]
    audio: str = Field(description="The next bytes of the file, as base64.")


class SpeechDoneEvent(BaseModel):
    type: Literal["speech.audio.done"]
    usage: dict[str, int]
    job_id: str
    warnings: list[str]
