"""Gets a text answer from an upstream's /chat/completions, and passes it on as it is written."""

from pydantic import BaseModel, JsonValue

from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.forwarded.model import Errand
from inkmill.pipeline.forwarded.upstream import cut_short, unusable


class _Delta(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    delta: _Delta = _Delta()
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int | None = 0


class _Chunk(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None


async def answer(errand: Errand, messages: list[JsonValue], max_tokens: int, **more: JsonValue) -> Artifact:
    """Ask the upstream to answer `messages` in text. `more` holds further fields for its request."""
    fields: dict[str, JsonValue] = {
        "messages": messages,
        "modalities": ["text"],
        "max_tokens": max_tokens,
        "seed": errand.seed,
        "stream": True,
        "stream_options": {"include_usage": True},
        **more,
    }
    pieces = []
    finish_reason = None
    usage = _Usage()
    async with errand.upstream.post("/chat/completions", fields) as reply:
        async for chunk in reply.events(_Chunk):
            usage = chunk.usage or usage
            for choice in chunk.choices[:1]:
                pieces.append(choice.delta.content or "")
                errand.write(pieces[-1])
                finish_reason = choice.finish_reason or finish_reason
    if finish_reason is None:
        raise cut_short()
    text = "".join(pieces)
    if not text.strip():
        raise unusable("holds no text")
    details = {"text": text, "finish_reason": finish_reason, **usage.model_dump()}
    return Artifact(text.encode(), "text/plain; charset=utf-8", "txt", 0, 0, errand.seed, details)
