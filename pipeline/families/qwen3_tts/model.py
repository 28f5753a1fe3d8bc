"""Qwen3-TTS as the API sees it, and its two ways to run: on this device, or on vLLM-Omni. No torch here."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from pydantic import Field, JsonValue

from inkmill.pipeline.audio.recordings import as_plain_wav, decode_recording
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.declared import idle, refusal
from inkmill.pipeline.device.preflight import check_machine
from inkmill.pipeline.engine import Artifact, Engine, EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.families.qwen3_tts.config import Kind, ModelConfig
from inkmill.pipeline.families.qwen3_tts.request import (
    CLONING_FIELDS,
    FRAME_COST,
    VOICES,
    Qwen3TtsInput,
    check_task,
    preset_for,
)
from inkmill.pipeline.families.qwen3_tts.text import Template
from inkmill.pipeline.family import Limits, LoraStore
from inkmill.pipeline.forwarded.model import Errand, ForwardedModel
from inkmill.pipeline.forwarded.speech import speak
from inkmill.pipeline.pictures.inline import data_url

_PUBLISHED = re.compile(r"Qwen/Qwen3-TTS-12Hz-[0-9.]+B-CustomVoice")
_UPSTREAM_TOKENS = 4096  # where vLLM-Omni stops, unless it is given a smaller number
_UPSTREAM_INSTRUCTIONS = 500  # the most characters that it takes
_PICTURE_OPTIONS = ("encoder_precision", "keep_bf16", "offload", "transformer", "text_encoder", "vae")


class Qwen3Tts(ForwardedModel[Qwen3TtsInput]):
    """A checkpoint does one task: preset voices, voice design or cloning.

    An API may have no checkpoint at hand, so it goes by the name unless `source` is a folder.
    """

    family = "qwen3-tts"
    description = "Qwen3-TTS speaks text in a preset, a designed or a cloned voice."
    request_type = Qwen3TtsInput
    file_fields = ("ref_audio",)
    native_fields = frozenset({"temperature", "top_k", "repetition_penalty", "timestamps"})

    def __init__(
        self,
        source: str,
        revision: str | None = None,
        limits: Limits | None = None,
        loras: LoraStore | None = None,
    ) -> None:
        self._revision = revision
        super().__init__(source, revision, limits, loras)

    def is_native_only(self, filled: Mapping[str, JsonValue]) -> bool:
        instructions = str(filled.get("instructions") or "")
        return len(instructions) > _UPSTREAM_INSTRUCTIONS or super().is_native_only(filled)

    def bounds(self) -> dict[str, Any]:
        hidden: Sequence[str] = {
            "CustomVoice": (*CLONING_FIELDS, "task_type"),
            "VoiceDesign": (*CLONING_FIELDS, "task_type", "voice"),
            "Base": ("task_type",),
            None: (),
        }[self._own_task]
        bounds = super().bounds()
        for name in ("ref_text", "instructions"):
            bounds[name] = Field(max_length=self.limits.max_prompt_characters)
        if self._own_task in ("VoiceDesign", None):
            bounds["instructions"] = Field(
                max_length=self.limits.max_prompt_characters, json_schema_extra={"x-in-view": True}
            )
        if self.presets or self._own_task == "Base":
            bounds["voice"] = Field(
                examples=list(self.presets) or None, json_schema_extra={"x-listed-as": "voices"}
            )
        elif self._own_task in ("CustomVoice", None):
            bounds["voice"] = Field(examples=list(VOICES))
        return bounds | {name: Field(json_schema_extra={"x-unavailable": True}) for name in hidden}

    def check(self, request: Qwen3TtsInput) -> None:
        task = self._task(request)
        if request.task_type not in (None, task):
            raise refusal(request, "task_type", f"this checkpoint does only {task}")
        check_task(request, task, self.presets)

    def complete(self, request: Qwen3TtsInput, files: Sequence[bytes], warnings: list[str]) -> Qwen3TtsInput:
        for recording in files:
            decode_recording(recording)
        task = self._task(request)
        if task == "Base" and not files:  # By now, a voice that the key keeps has become `ref_audio`.
            raise refusal(request, "voice", "you have no such voice. Keep one with POST /v1/audio/voices")
        voice = request.voice and request.voice.lower()
        if task == "VoiceDesign" or files:  # OpenAI's clients always send one
            warnings += idle(request, ["voice"], "on a designed or cloned voice")
            voice = None
        elif task == "CustomVoice" and self.presets:
            voice = preset_for(request.voice, self.presets)
        if task == "Base" or (self._config and not self._config.takes_instructions):
            warnings += idle(request, ["instructions"], "on this checkpoint, unless an upstream runs it")
        return request.model_copy(update={"task_type": task, "voice": voice})

    def cost(self, request: Qwen3TtsInput) -> float:
        return FRAME_COST * request.expected_frames

    def steps(self, request: Qwen3TtsInput) -> int:
        return request.expected_frames

    def check_tokenizer(self) -> None:
        self._template.speech("a")

    def check_device(self, options: EngineOptions) -> None:
        check_machine(options)
        if options.precision not in (None, "bf16", "fp32"):
            raise SetupError(f"--precision is {options.precision}, but {self.family} runs in bf16 or fp32.")
        given = [name for name in _PICTURE_OPTIONS if getattr(options, name)]
        if options.gpus > 1:
            given.append("gpus")
        if given:
            raise SetupError(f"--{given[0].replace('_', '-')} is for picture models, not for {self.family}.")
        self.check_tokenizer()

    def load(self, options: EngineOptions) -> Engine:
        self.check_device(options)
        from inkmill.pipeline.families.qwen3_tts.loading import load_engine

        return load_engine(self._checkpoint, self._template, options)

    def try_kernels(self, options: EngineOptions) -> str:
        from inkmill.pipeline.families.qwen3_tts.loading import try_layer

        return try_layer(options)

    def prepare(self, files: Sequence[bytes]) -> Sequence[bytes]:
        return [as_plain_wav(recording) for recording in files]

    async def make(self, request: Qwen3TtsInput, errand: Errand) -> Artifact:
        plain = {"voice", "instructions", "language", "task_type", "max_new_tokens"}
        fields = request.model_dump(include=plain) | {"input": request.prompt}
        # The server refuses these for the other tasks, even as false.
        fields |= {
            "ref_text": request.ref_text or None,
            "x_vector_only_mode": request.x_vector_only_mode or None,
        }
        for recording in errand.files:
            fields["ref_audio"] = data_url(recording, "audio/wav")
        max_tokens = request.max_new_tokens or _UPSTREAM_TOKENS
        return await speak(
            errand,
            fields,
            request.output_format,
            request.sample_rate,
            speed=request.speed,
            max_tokens=max_tokens,
        )

    def _task(self, request: Qwen3TtsInput) -> Kind:
        return self._own_task or request.task_type or ("Base" if request.ref_audio else "CustomVoice")

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint.locate(self.source, self._revision)

    @cached_property
    def _template(self) -> Template:
        return Template(self._checkpoint, self._checkpoint.read("config.json", ModelConfig))

    @cached_property
    def _config(self) -> ModelConfig | None:
        if not (Path(self.source).expanduser() / "config.json").is_file():
            return None
        return Checkpoint.locate(self.source).read("config.json", ModelConfig)

    @property
    def _own_task(self) -> Kind | None:
        if self._config:
            return self._config.kind
        name = self.source.rstrip("/").lower()
        return next((task for task in get_args(Kind) if name.endswith(f"-{task.lower()}")), None)

    @property
    def clones(self) -> bool:
        return self._own_task in ("Base", None)

    @property
    def presets(self) -> Sequence[str]:
        """The presets, if they are known."""
        if self._config:
            return list(self._config.talker_config.spk_id)
        return VOICES if _PUBLISHED.fullmatch(self.source) else ()
