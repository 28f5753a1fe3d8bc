"""Gets samples from an upstream's /audio/speech, and passes them on in the job's own format."""

import asyncio
from collections.abc import AsyncIterator, Mapping

import numpy as np
from pydantic import BaseModel, JsonValue

from inkmill.pipeline.audio.formats import AudioFormat
from inkmill.pipeline.audio.sound import SoundFile
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import UpstreamFault
from inkmill.pipeline.forwarded.model import Errand
from inkmill.pipeline.forwarded.upstream import Reply, cut_short, from_base64, unusable

_RATE = 24_000
_FILE_OPENINGS = (b"RIFF", b"ID3\x03", b"ID3\x04", b"OggS", b"fLaC")
_TOKENS_HEADER = "x-vllm-omni-output-tokens"
# vLLM-Omni reports an error with these words when a cloned voice reaches its limit of tokens.
_OUT_OF_TOKENS = "did not emit codec EOS before its token budget"


class _Usage(BaseModel):
    output_tokens: int = 0


class _Event(BaseModel):
    type: str
    audio: str = ""
    usage: _Usage | None = None
    truncated: bool = False


async def speak(
    errand: Errand,
    fields: Mapping[str, JsonValue],
    audio_format: AudioFormat,
    sample_rate: int,
    *,
    speed: float = 1.0,
    max_tokens: int | None = None,
) -> Artifact:
    """Ask the upstream for speech with `fields`. Listeners hear it as it is made.

    vLLM-Omni streams only plain samples at speed 1, so the file is made here. It does not say that it has
    cut a speech short. It has, if it used all of `max_tokens`.
    """
    file = SoundFile(audio_format, _RATE, sample_rate, speed, errand.model_name, errand.seed)
    # Unlike raw bytes, events say whether the audio ended or broke off.
    how: dict[str, JsonValue] = {"response_format": "pcm", "sample_rate": _RATE, "stream_format": "sse"}
    done = None
    rest = b""  # An event may end in the middle of a sample.
    played = 0
    async with errand.upstream.post("/audio/speech", {**fields, **how, "seed": errand.seed}) as reply:
        async for piece in _pieces(reply):
            if isinstance(piece, _Event):
                done = piece
                continue
            rest += piece
            if not file.added and rest.startswith(_FILE_OPENINGS):
                raise unusable("cannot be decoded as pcm")
            count = len(rest) // 2
            file.add(np.frombuffer(rest, "<i2", count) / np.float32(32767))
            rest = rest[2 * count :]
            if chunk := await asyncio.to_thread(file.since, played):
                await errand.play(file.content_type, chunk)
                played += len(chunk)
    if done is None:
        raise cut_short()
    if rest:
        raise unusable("cannot be decoded as pcm")
    if not file.added:
        raise unusable("holds no audio")
    used_all_tokens = bool(max_tokens and done.usage and done.usage.output_tokens >= max_tokens)
    return await asyncio.to_thread(file.finish, done.truncated or used_all_tokens)


async def _pieces(reply: Reply) -> AsyncIterator[bytes | _Event]:
    """The bytes of the samples, and then the event that ends them."""
    if not reply.is_stream:
        if not reply.content_type.startswith("audio/"):
            raise unusable("is not audio")  # Any bytes would pass for samples.
        yield await reply.read()
        tokens = reply.header(_TOKENS_HEADER)
        yield _Event(type="whole", usage=_Usage(output_tokens=int(tokens)) if tokens.isdecimal() else None)
        return
    try:
        async for event in reply.events(_Event):
            if event.type == "speech.audio.done":
                yield event
            elif event.type == "speech.audio.delta":
                yield from_base64(event.audio)
    except UpstreamFault as fault:
        if _OUT_OF_TOKENS not in str(fault):
            raise
        yield _Event(type="error", truncated=True)
