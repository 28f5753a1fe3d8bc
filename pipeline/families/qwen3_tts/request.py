"""The one declaration of a speech job's input, for the native engine and for an upstream alike."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from inkmill.pipeline.audio.formats import AudioFormat
from inkmill.pipeline.declared import ADDED, LONG_TEXT, AudioLink, Declaration, refusal
from inkmill.pipeline.families.qwen3_tts.config import Kind
from inkmill.pipeline.families.qwen3_tts.parts import LANGUAGES, expected_frames

Language = Literal[
    "Auto", "Chinese", "English", "Japanese", "Korean",
    "German", "French", "Russian", "Portuguese", "Spanish", "Italian"
]  # fmt: skip

VOICES = ("vivian", "serena", "uncle_fu", "dylan", "eric", "ryan", "aiden", "ono_anna", "sohee")
# The preset that stands for each of OpenAI's voices.
OPENAI_VOICES = {
    "alloy": "vivian", "ash": "aiden", "ballad": "ryan", "cedar": "aiden", "coral": "serena",
    "echo": "aiden", "fable": "ryan", "marin": "vivian", "nova": "vivian", "onyx": "uncle_fu",
    "sage": "serena", "shimmer": "serena", "verse": "ryan",
}  # fmt: skip
CLONING_FIELDS = ("ref_audio", "ref_text", "x_vector_only_mode")
FRAME_COST = 0.0045  # an H100's seconds for one frame of a lone stream


def _named(value: object) -> object:
    """A language by its name in any case, or by a code such as `en-US`. Anything else stays as it came."""
    if not isinstance(value, str):
        return value
    if value.title() in get_args(Language):
        return value.title()
    return LANGUAGES.get(re.split("[-_]", value.lower())[0], value)


def _whole(value: object) -> object:
    """A form or a sheet gives a number as text, which a Literal would refuse."""
    return int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value


class Qwen3TtsInput(Declaration):
    """Speech in a preset voice, in one designed from a description, or in one cloned from a recording."""

    prompt: str = Field(description="What to say.", json_schema_extra=LONG_TEXT)
    voice: str | None = Field(
        None, max_length=200, description="A preset (vivian by default), or a voice that you keep."
    )
    instructions: str | None = Field(
        None,
        description="How to say it. For VoiceDesign, the description of the voice.",
        json_schema_extra=LONG_TEXT,
    )
    language: Annotated[Language, BeforeValidator(_named)] = Field(
        "Auto", description="The prompt's language, by its name or its code."
    )
    ref_audio: AudioLink | None = Field(None, description="From 1 to 30 seconds of the voice to clone.")
    ref_text: str | None = Field(
        None,
        description="What is said in `ref_audio`.",
        json_schema_extra=LONG_TEXT | {"x-shown-with": ["ref_audio"]},
    )
    x_vector_only_mode: bool = Field(False, description="Clone from the sound alone, with no `ref_text`.")
    task_type: Kind | None = Field(None, description="By default the checkpoint's own. `Base` clones.")
    speed: float = Field(1.0, ge=0.25, le=4, description="How fast it plays. The pitch stays.")
    output_format: AudioFormat = Field("wav", description="The file's format.")
    sample_rate: Annotated[Literal[24000, 8000], BeforeValidator(_whole)] = Field(
        24000, description="In hertz."
    )
    max_new_tokens: int | None = Field(
        None, ge=2, le=4096, description="The longest that it may speak: 80 ms for each token but the first."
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
    timestamps: bool = Field(
        False,
        description="Give each sentence's start and end, by speaking the sentences one by one.",
        json_schema_extra=ADDED,
    )

    @property
    def expected_frames(self) -> int:
        frames = expected_frames(self.prompt)
        return min(frames, self.max_new_tokens or frames)


def preset_for(name: str | None, presets: Sequence[str]) -> str | None:
    """The preset that a name means, as the checkpoint spells it. No name means the usual one."""
    if name in presets:
        return name
    by_name = {preset.lower(): preset for preset in presets}
    usual = by_name.get(VOICES[0], presets[0])
    if not name:
        return usual
    name = name.lower()
    if name in OPENAI_VOICES and name not in by_name:
        return by_name.get(OPENAI_VOICES[name], usual)
    return by_name.get(name)


def check_task(request: Qwen3TtsInput, task: Kind, voices: Sequence[str]) -> None:
    """Refuse a request that a checkpoint of this task cannot speak. Raises InputError."""
    if not request.prompt.strip():
        raise refusal(request, "prompt", "should have something to say")
    if task != "Base" and (given := [name for name in CLONING_FIELDS if getattr(request, name)]):
        raise refusal(request, given[0], f"only a Base checkpoint clones a voice, and this task is {task}")
    if task == "CustomVoice" and voices and not preset_for(request.voice, voices):
        raise refusal(request, "voice", f"should be one of {', '.join(voices)}")
    if task == "VoiceDesign" and not request.instructions:
        raise refusal(request, "instructions", "VoiceDesign needs a description of the voice")
    if task == "Base" and not (request.ref_audio or request.voice):
        raise refusal(request, "ref_audio", "cloning needs a recording, or a voice that you keep")
    if request.ref_audio and not ((request.ref_text or "").strip() or request.x_vector_only_mode):
        raise refusal(request, "ref_text", "cloning needs the recording's words, or x_vector_only_mode")
