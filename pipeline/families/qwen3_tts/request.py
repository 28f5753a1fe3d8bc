"""The one declaration of a speech job's input, for the native engine and for an upstream alike."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from inkmill.pipeline.audio.formats import AudioFormat
from inkmill.pipeline.declared import ADDED, LONG_TEXT, AudioLink, Declaration, refusal
from inkmill.pipeline.families.qwen3_tts.config import Kind
from inkmill.pipeline.families.qwen3_tts.text import expected_frames

Language = Literal[
    "Auto", "Chinese", "English", "Japanese", "Korean",
    "German", "French", "Russian", "Portuguese", "Spanish", "Italian"
]  # fmt: skip

VOICES = ("vivian", "serena", "uncle_fu", "dylan", "eric", "ryan", "aiden", "ono_anna", "sohee")
CLONING_FIELDS = ("ref_audio", "ref_text", "x_vector_only_mode")
FRAME_COST = 0.0045  # an H100's seconds for one frame of a lone stream


def _titled(value: object) -> object:
    return value.title() if isinstance(value, str) else value


def _whole(value: object) -> object:
    """A form or a sheet gives a number as text, which a Literal would refuse."""
    return int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value


class Qwen3TtsInput(Declaration):
    """Speech in a preset voice, in one designed from a description, or in one cloned from a recording."""

    prompt: str = Field(description="What to say.", json_schema_extra=LONG_TEXT)
    voice: str | None = Field(
        None, max_length=200, description="A preset (vivian by default), or a voice that the upstream keeps."
    )
    instructions: str | None = Field(
        None,
        max_length=500,
        description="How to say it. For VoiceDesign, the description of the voice.",
        json_schema_extra=LONG_TEXT,
    )
    language: Annotated[Language, BeforeValidator(_titled)] = Field(
        "Auto", description="The prompt's language."
    )
    ref_audio: AudioLink | None = Field(None, description="From 1 to 30 seconds of the voice to clone.")
    ref_text: str | None = Field(
        None, description="What is said in `ref_audio`.", json_schema_extra=LONG_TEXT
    )
    x_vector_only_mode: bool = Field(False, description="Clone from the sound alone, with no `ref_text`.")
    task_type: Kind | None = Field(None, description="By default the checkpoint's own. `Base` clones.")
    speed: float = Field(
        1.0, ge=0.25, le=4, description="At any but 1, the audio comes only once it is whole."
    )
    output_format: AudioFormat = Field("wav", description="Only wav and pcm can be heard as they are made.")
    sample_rate: Annotated[Literal[24000, 8000], BeforeValidator(_whole)] = Field(
        24000, description="In hertz."
    )
    max_new_tokens: int | None = Field(
        None, ge=1, le=4096, description="The longest that it may speak, at about 12 tokens a second."
    )
    seed: int | None = Field(None, ge=0, lt=2**63, description="Drawn at random if left out.")
    output: Literal["audio"] = Field("audio", description="What it makes.")
    temperature: float | None = Field(
        None,
        ge=0,
        le=5,
        description="How freely it varies. 0 is greedy. By default the checkpoint's own.",
        json_schema_extra=ADDED,
    )
    top_k: int | None = Field(
        None,
        ge=1,
        le=100_000,
        description="Each code is drawn from this many of the likeliest. By default the checkpoint's own.",
        json_schema_extra=ADDED,
    )
    repetition_penalty: float | None = Field(
        None,
        ge=0.1,
        le=10,
        description="Above 1, it discourages sounds that it has made. By default the checkpoint's own.",
        json_schema_extra=ADDED,
    )

    @property
    def live(self) -> bool:
        """Whether the file can be heard while it is being made."""
        return self.output_format in ("wav", "pcm") and self.speed == 1

    @property
    def expected_frames(self) -> int:
        frames = expected_frames(self.prompt)
        return min(frames, self.max_new_tokens or frames)


def usual_voice(voices: Sequence[str]) -> str:
    return VOICES[0] if VOICES[0] in voices else voices[0]


def check_task(request: Qwen3TtsInput, task: Kind, voices: Sequence[str]) -> None:
    """Refuse a request that a checkpoint of this task cannot speak. Raises InputError."""
    if not request.prompt.strip():
        raise refusal(request, "prompt", "should have something to say")
    if task != "Base" and (given := [name for name in CLONING_FIELDS if getattr(request, name)]):
        raise refusal(request, given[0], f"only a Base checkpoint clones a voice, and this task is {task}")
    if task == "CustomVoice" and voices and request.voice and request.voice.lower() not in voices:
        raise refusal(request, "voice", f"should be one of {', '.join(voices)}")
    if task == "VoiceDesign" and not request.instructions:
        raise refusal(request, "instructions", "VoiceDesign needs a description of the voice")
    if task == "Base" and not (request.ref_audio or request.voice):
        raise refusal(request, "ref_audio", "cloning needs a recording, or a voice that the upstream keeps")
    if request.ref_audio and not ((request.ref_text or "").strip() or request.x_vector_only_mode):
        raise refusal(request, "ref_text", "cloning needs the recording's words, or x_vector_only_mode")
