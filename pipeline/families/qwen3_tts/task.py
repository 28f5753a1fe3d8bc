"""A speech job's state in the engine, and the work on a CPU that readies it."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from inkmill.pipeline.audio.recordings import decode_recording
from inkmill.pipeline.audio.sound import SoundFile
from inkmill.pipeline.declared import refusal
from inkmill.pipeline.engine import Artifact, Sample, Task
from inkmill.pipeline.families.qwen3_tts.config import Config
from inkmill.pipeline.families.qwen3_tts.frames import PROMPT_ROWS, Utterance
from inkmill.pipeline.families.qwen3_tts.prompt import Recorded, Script
from inkmill.pipeline.families.qwen3_tts.request import FRAME_COST, Qwen3TtsInput, check_task, usual_voice
from inkmill.pipeline.families.qwen3_tts.talker import Sampling
from inkmill.pipeline.families.qwen3_tts.text import Template, split
from inkmill.pipeline.forwarded.speech import audio_artifact

_PART_TOKENS = 2048  # nearly three times what the longest part should take


@dataclass(frozen=True)
class Recording:
    samples: NDArray[np.float32]
    key: tuple[
        str, bytes, bool
    ]  # in the cache: its owner, its digest, and whether only the speaker is wanted


@dataclass(eq=False)
class Speech(Sample):
    """A job's one output while it is being spoken. A step is a frame.

    Its true length is known only at its end, so `steps` is an estimate, and `step` reaches it only then.
    """

    request: Qwen3TtsInput
    scripts: list[Script]  # the parts that have not begun
    sampling: Sampling
    part_tokens: int  # the most that one part may take
    recording: Recording | None
    file: SoundFile
    random: np.random.Generator
    steps: int
    gpu_seconds: float = 0.0
    recorded: Recorded | None = None
    utterance: Utterance | None = None
    codes: list[list[int]] = field(default_factory=list)  # of each frame so far
    truncated: bool = False

    @property
    def ended(self) -> bool:
        return self.step == self.steps

    @property
    def step_cost(self) -> float:
        return FRAME_COST

    @property
    def tokens_left(self) -> int:
        """What the next part may take. The last token is the end code's turn, and makes no sound."""
        if self.request.max_new_tokens is None:
            return self.part_tokens
        return self.request.max_new_tokens - len(self.codes)

    def encode(self) -> Artifact:
        data, seconds = self.file.finish()
        seed = self.request.seed or 0
        return audio_artifact(data, self.file.format, seed, seconds, self.file.rate, self.truncated)


class SpeechTask(Task):
    def __init__(self, speech: Speech, memory_bytes: int) -> None:
        self.speech = speech
        self.samples = [speech]
        self.cost = FRAME_COST * speech.steps
        self.memory_bytes = memory_bytes
        # The worker passes this on to listeners as it grows.
        self.audio = speech.file if speech.request.live else None

    @property
    def gpu_seconds(self) -> float:
        return self.speech.gpu_seconds


def prepare(
    config: Config, template: Template, request: Qwen3TtsInput, files: Sequence[bytes], owner: str
) -> Speech:
    """Check a request against the checkpoint, which an API may lack, and tokenize it. Raises InputError."""
    kind = config.model.kind
    check_task(request, kind, list(config.talker.spk_id))
    if kind == "Base" and not files:
        raise refusal(request, "ref_audio", "this worker keeps no voices, so cloning needs a recording")
    recording = None
    transcript = []
    if files:
        key = (owner, hashlib.sha256(files[0]).digest(), request.x_vector_only_mode)
        recording = Recording(decode_recording(files[0], config.codec.input_sample_rate), key)
        if not request.x_vector_only_mode:
            transcript = template.transcript(request.ref_text or "")
    instructions = []
    if request.instructions and config.model.takes_instructions:
        instructions = template.instructions(request.instructions)
    language, preset = _voice(config, request)
    scripts = [
        Script(instructions, role, transcript, words, language, preset)
        for role, words in map(template.speech, split(request.prompt))
    ]
    return Speech(
        request,
        scripts,
        _sampling(config, request),
        request.max_new_tokens or min(config.sampling.max_new_tokens, _PART_TOKENS),
        recording,
        SoundFile(request.output_format, config.codec.output_sample_rate, request.sample_rate, request.speed),
        np.random.default_rng(request.seed or 0),
        request.expected_frames,
    )


def positions(config: Config, speech: Speech) -> int:
    """The most positions that the talker's cache holds for any one part."""
    recorded = 0
    if speech.recording:
        recorded = math.ceil(len(speech.recording.samples) / config.codec.encode_downsample_rate)
    return max(script.rows for script in speech.scripts) + recorded + max(speech.part_tokens, PROMPT_ROWS)


def _voice(config: Config, request: Qwen3TtsInput) -> tuple[int | None, int | None]:
    """The codes of the language and of the preset voice."""
    talker = config.talker
    language = request.language.lower()
    if language != "auto" and language not in talker.codec_language_id:
        raise refusal(request, "language", f"this checkpoint speaks {', '.join(talker.codec_language_id)}")
    if config.model.kind != "CustomVoice" or not talker.spk_id:
        return talker.codec_language_id.get(language), None
    voice = (request.voice or usual_voice(list(talker.spk_id))).lower()
    if language in ("auto", "chinese"):
        language = talker.spk_is_dialect.get(voice) or language
    return talker.codec_language_id.get(language), talker.spk_id[voice]


def _sampling(config: Config, request: Qwen3TtsInput) -> Sampling:
    """The request's temperature and top_k hold for both stages."""
    usual = config.sampling
    temperatures = [
        usual.temperature * usual.do_sample,
        usual.subtalker_temperature * usual.subtalker_dosample,
    ]
    if request.temperature is not None:
        temperatures = [request.temperature] * 2
    every_code = config.talker.vocab_size
    return Sampling(
        temperatures[0],
        request.top_k or usual.top_k or every_code,
        temperatures[1],
        request.top_k or usual.subtalker_top_k or every_code,
        request.repetition_penalty or usual.repetition_penalty,
    )
