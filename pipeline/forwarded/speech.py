"""Audio from an upstream's /audio/speech: passed on as it is made, then checked as a whole file."""

import asyncio
import io
import struct
from collections.abc import Mapping
from typing import Literal

import soundfile
from pydantic import BaseModel, JsonValue

from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import UpstreamFault
from inkmill.pipeline.forwarded.model import Errand
from inkmill.pipeline.forwarded.upstream import Reply, cut_short, from_base64, unusable

AudioFormat = Literal["wav", "pcm", "flac", "mp3", "opus"]

CONTENT_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
}
_CONTAINERS = {"wav": ("WAV", "WAVEX"), "flac": ("FLAC",), "mp3": ("MP3",), "opus": ("OGG",)}
_TOKENS_HEADER = "x-vllm-omni-output-tokens"
_OUT_OF_TOKENS = (
    "did not emit codec EOS before its token budget"  # how vLLM-Omni ends a clone that it has cut
)
_HEADER_BYTES = 128
_BLOCK_FRAMES = 1 << 16
_MOST_SECONDS = 4 * 3600  # a small compressed file can hold days of silence


class _Usage(BaseModel):
    output_tokens: int = 0


class _Event(BaseModel):
    type: str
    audio: str = ""
    usage: _Usage | None = None
    truncated: bool = False


def audio_artifact(
    data: bytes, audio_format: AudioFormat, seed: int, seconds: float, sample_rate: int, truncated: bool
) -> Artifact:
    details: dict[str, JsonValue] = {"duration_seconds": round(seconds, 3), "sample_rate": sample_rate}
    if truncated:
        details["truncated"] = True
    return Artifact(data, CONTENT_TYPES[audio_format], audio_format, 0, 0, seed, details)


async def speak(
    errand: Errand,
    fields: Mapping[str, JsonValue],
    audio_format: AudioFormat,
    sample_rate: int,
    *,
    live: bool,
    max_tokens: int | None = None,
) -> Artifact:
    """`live` asks for events, not raw bytes, because only they say whether the audio ended or broke off.

    vLLM-Omni does not say that it has cut a speech short. It has, if it used all of `max_tokens`.
    """
    asked = {**fields, "response_format": audio_format, "seed": errand.seed}
    async with errand.upstream.post(
        "/audio/speech", asked | ({"stream_format": "sse"} if live else {})
    ) as reply:
        if reply.is_stream:
            data, done = await _listen(reply, errand, audio_format)
        elif audio_format == "pcm" and not reply.content_type.startswith("audio/"):
            raise unusable("is not audio")  # any bytes would pass for samples
        else:
            data = await reply.read()
            used = reply.header(_TOKENS_HEADER)
            done = _Event(type="whole", usage=_Usage(output_tokens=int(used)) if used.isdecimal() else None)
    frames, sample_rate = await asyncio.to_thread(_measure, data, audio_format, sample_rate)
    truncated = done.truncated or bool(max_tokens and done.usage and done.usage.output_tokens >= max_tokens)
    return audio_artifact(data, audio_format, errand.seed, frames / sample_rate, sample_rate, truncated)


async def _listen(reply: Reply, errand: Errand, audio_format: AudioFormat) -> tuple[bytes, _Event]:
    """The whole file, and the event that ended it."""
    data = bytearray()
    played = 0
    done = None
    try:
        async for event in reply.events(_Event):
            if event.type == "speech.audio.done":
                done = event
            elif event.type == "speech.audio.delta":
                data += from_base64(event.audio)
                if len(data) > _HEADER_BYTES:  # a header alone would commit a listener to this attempt
                    await errand.play(CONTENT_TYPES[audio_format], bytes(data[played:]))
                    played = len(data)
    except UpstreamFault as fault:
        if _OUT_OF_TOKENS not in str(fault):
            raise
        done = _Event(type="error", truncated=True)
    if done is None:
        raise cut_short()
    samples_at = data.find(b"data", 12, _HEADER_BYTES) + 8
    if audio_format == "wav" and 8 < samples_at <= len(data):  # a stream's header has no lengths yet
        struct.pack_into("<I", data, 4, len(data) - 8)
        struct.pack_into("<I", data, samples_at - 4, len(data) - samples_at)
    return bytes(data), done


def _measure(data: bytes, audio_format: AudioFormat, pcm_rate: int) -> tuple[int, int]:
    """Decode all of it, and return its frames and its sample rate."""
    undecodable = unusable(f"cannot be decoded as {audio_format}")
    if audio_format == "pcm" or not data:
        frames, rate = len(data) // 2, pcm_rate
        if len(data) % 2:
            raise undecodable
    else:
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                frames, rate = 0, file.samplerate
                while frames <= _MOST_SECONDS * rate and (block := len(file.read(_BLOCK_FRAMES, "int16"))):
                    frames += block
                if file.format not in _CONTAINERS[audio_format] or frames > _MOST_SECONDS * rate:
                    raise undecodable
        except soundfile.SoundFileError:
            raise undecodable from None
    if not frames:
        raise unusable("holds no audio")
    return frames, rate
