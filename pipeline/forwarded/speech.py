"""Gets audio from an upstream's /audio/speech, passes it on as it is made, and checks the whole file."""

import asyncio
import io
import struct
from collections.abc import Mapping

import soundfile
from pydantic import BaseModel, JsonValue

from inkmill.pipeline.audio.formats import CONTENT_TYPES, AudioFormat
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import InputError, UpstreamFault
from inkmill.pipeline.forwarded.model import Errand
from inkmill.pipeline.forwarded.upstream import Reply, cut_short, from_base64, unusable

_CONTAINERS = {"wav": ("WAV", "WAVEX"), "flac": ("FLAC",), "mp3": ("MP3",), "opus": ("OGG",)}
_TOKENS_HEADER = "x-vllm-omni-output-tokens"
# vLLM-Omni reports an error with these words when a cloned voice reaches its limit of tokens.
_OUT_OF_TOKENS = "did not emit codec EOS before its token budget"
_HEADER_BYTES = 128
_BLOCK_FRAMES = 1 << 16
_MOST_SECONDS = 4 * 3600  # A small compressed file can hold days of silence.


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
    """A job's output for a finished sound file. Native speech uses it too."""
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
    """Ask the upstream for speech with `fields`. If `live` is set, listeners hear it as it is made.

    vLLM-Omni does not say that it has cut a speech short. It has, if it used all of `max_tokens`.
    """
    asked = {**fields, "response_format": audio_format, "seed": errand.seed}
    if live:
        asked["stream_format"] = "sse"  # Unlike raw bytes, events say whether the audio ended or broke off.
    try:
        async with errand.upstream.post("/audio/speech", asked) as reply:
            if reply.is_stream:
                data, done = await _listen(reply, errand, audio_format)
            else:
                data, done = await _read_whole(reply, audio_format)
    except UpstreamFault as fault:
        if _OUT_OF_TOKENS not in str(fault):
            raise
        # Another attempt would have the same seed, and so the same end.
        remedy = "Use a shorter text, a larger max_new_tokens, another seed, or wav at speed 1."
        raise InputError(f"{fault} {remedy}", code="upstream_refused") from None
    frames, sample_rate = await asyncio.to_thread(_measure, data, audio_format, sample_rate)
    used_all_tokens = bool(max_tokens and done.usage and done.usage.output_tokens >= max_tokens)
    truncated = done.truncated or used_all_tokens
    return audio_artifact(data, audio_format, errand.seed, frames / sample_rate, sample_rate, truncated)


async def _read_whole(reply: Reply, audio_format: AudioFormat) -> tuple[bytes, _Event]:
    """Read a reply that is not streamed, and describe its end as a stream's last event would."""
    if audio_format == "pcm" and not reply.content_type.startswith("audio/"):
        raise unusable("is not audio")  # Any bytes would pass for samples.
    tokens = reply.header(_TOKENS_HEADER)
    usage = _Usage(output_tokens=int(tokens)) if tokens.isdecimal() else None
    return await reply.read(), _Event(type="whole", usage=usage)


async def _listen(reply: Reply, errand: Errand, audio_format: AudioFormat) -> tuple[bytes, _Event]:
    """Pass a stream's audio on to listeners. Return the whole file, and the event that ended it."""
    data = bytearray()
    played = 0
    done = None
    try:
        async for event in reply.events(_Event):
            if event.type == "speech.audio.done":
                done = event
            elif event.type == "speech.audio.delta":
                data += from_base64(event.audio)
                if len(data) > _HEADER_BYTES:  # A header alone would tie a listener to this attempt.
                    await errand.play(CONTENT_TYPES[audio_format], bytes(data[played:]))
                    played = len(data)
    except UpstreamFault as fault:
        if _OUT_OF_TOKENS not in str(fault):
            raise
        done = _Event(type="error", truncated=True)
    if done is None:
        raise cut_short()
    samples_at = data.find(b"data", 12, _HEADER_BYTES) + 8
    if audio_format == "wav" and 8 < samples_at <= len(data):  # A stream's header has no lengths.
        struct.pack_into("<I", data, 4, len(data) - 8)
        struct.pack_into("<I", data, samples_at - 4, len(data) - samples_at)
    return bytes(data), done


def _measure(data: bytes, audio_format: AudioFormat, pcm_rate: int) -> tuple[int, int]:
    """Decode all of it, and return its frames and its sample rate."""
    undecodable = unusable(f"cannot be decoded as {audio_format}")
    if audio_format == "pcm" or not data:
        frames = len(data) // 2
        rate = pcm_rate
        if len(data) % 2:
            raise undecodable
    else:
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                frames = 0
                rate = file.samplerate
                while frames <= _MOST_SECONDS * rate and (block := len(file.read(_BLOCK_FRAMES, "int16"))):
                    frames += block
                if file.format not in _CONTAINERS[audio_format] or frames > _MOST_SECONDS * rate:
                    raise undecodable
        except soundfile.SoundFileError:
            raise undecodable from None
    if not frames:
        raise unusable("holds no audio")
    return frames, rate
