"""A speech job's state in the engine, and the work on a CPU that readies it."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from inkmill.pipeline.audio.recordings import RATE, decode_recording
from inkmill.pipeline.audio.sound import SoundFile
from inkmill.pipeline.declared import refusal
from inkmill.pipeline.engine import Artifact, Sample, Task
from inkmill.pipeline.errors import GenerationError
from inkmill.pipeline.families.qwen3_tts.config import Config
from inkmill.pipeline.families.qwen3_tts.frames import Utterance
from inkmill.pipeline.families.qwen3_tts.parts import most_frames, split
from inkmill.pipeline.families.qwen3_tts.prefill import PROMPT_ROWS
from inkmill.pipeline.families.qwen3_tts.prompt import Recorded, Script
from inkmill.pipeline.families.qwen3_tts.request import FRAME_COST, Qwen3TtsInput, check_task, preset_for
from inkmill.pipeline.families.qwen3_tts.talker import Sampling
from inkmill.pipeline.families.qwen3_tts.text import Template

_TRIES = 3  # at a part; the model misses its end code about once in 250
_SILENCE_SECONDS = 0.5  # after a recording, so that its last sound does not leak into the speech


@dataclass(frozen=True)
class Recording:
    samples: NDArray[np.float32]
    # In the cache: its owner, its digest, and whether only the speaker is wanted.
    key: tuple[str, bytes, bool]


@dataclass(eq=False)
class Speech(Sample):
    """A job's one output while it is being spoken. A step is a frame.

    Its true length is known only at its end, so `steps` is an estimate, and `step` reaches it only then.
    """

    request: Qwen3TtsInput
    scripts: list[Script]  # the part that is being said, and those after it
    sampling: Sampling
    designed: bool  # If so, each part goes on from the one before, which keeps the voice.
    recording: Recording | None
    file: SoundFile
    random: np.random.Generator
    steps: int
    gpu_seconds: float = 0.0
    recorded: Recorded | None = None
    utterance: Utterance | None = None
    codes: list[list[int]] = field(default_factory=list)  # of each frame so far
    truncated: bool = False
    failure: GenerationError | None = None
    lead_in: list[list[int]] = field(default_factory=list)  # the codes that this part goes on from
    said: list[tuple[str, float]] = field(default_factory=list)  # each finished part, and when it ends
    first_frame: int = 0  # of this part
    first_sample: int = 0
    tries: int = 1

    @property
    def ended(self) -> bool:
        return self.step == self.steps

    @property
    def step_cost(self) -> float:
        return FRAME_COST

    @property
    def tokens_left(self) -> int:
        """What this part may take. The last token is the end code's turn, and makes no sound."""
        if self.request.max_new_tokens is None:
            return most_frames(self.scripts[0].text)
        return self.request.max_new_tokens - len(self.codes)

    def end_part(self, said_all: bool) -> None:
        """Go on to the next part, say this one again, or end. If not `said_all`, it ran out of tokens."""
        if not said_all and self.request.max_new_tokens is None:
            self._retry_part()
            return
        script = self.scripts.pop(0)
        self.said.append((script.text, self.file.seconds))
        self.truncated = not said_all
        if self.truncated or not self.scripts:
            self.step = self.steps
        elif self.designed:
            self.lead_in = self.codes[self.first_frame :]
            self.scripts[0] = replace(self.scripts[0], transcript=script.words)
        self.first_frame = len(self.codes)
        self.first_sample = self.file.added
        self.tries = 1

    def _retry_part(self) -> None:
        if self.tries < _TRIES and self.file.rewind(self.first_sample):
            self.tries += 1
            del self.codes[self.first_frame :]
            return
        outcome = "A listener had heard it, so it could not be made again."
        if self.tries == _TRIES:
            outcome = f"It did so in all {_TRIES} tries."
        self.failure = GenerationError(
            f"The model did not stop at the end of the text, and ran on far longer than it takes to say. "
            f"{outcome} Try another seed, or set max_new_tokens if the speech is meant to be that slow.",
            code="runaway_speech",
        )
        self.step = self.steps

    def encode(self) -> Artifact:
        artifact = self.file.finish(self.truncated)
        if not self.request.timestamps:
            return artifact
        # A change of speed can make the file a few milliseconds longer or shorter than its parts.
        duration = cast(float, artifact.details["duration_seconds"])
        ends = [*(min(round(end, 3), duration) for _, end in self.said[:-1]), duration]
        sentences: list[JsonValue] = [
            {"text": text, "start": start, "end": end}
            for (text, _), start, end in zip(self.said, [0.0, *ends], ends, strict=False)
        ]
        return replace(artifact, details={**artifact.details, "sentences": sentences})


class SpeechTask(Task):
    def __init__(self, speech: Speech, memory_bytes: int) -> None:
        self.speech = speech
        self.samples = [speech]
        self.cost = FRAME_COST * speech.steps
        self.memory_bytes = memory_bytes
        # The worker passes this on to listeners as it grows.
        self.audio = speech.file

    @property
    def gpu_seconds(self) -> float:
        return self.speech.gpu_seconds

    @property
    def lasts_seconds(self) -> float:
        return self.speech.file.seconds


def prepare(
    config: Config,
    template: Template,
    request: Qwen3TtsInput,
    files: Sequence[bytes],
    owner: str,
    model_name: str,
) -> Speech:
    """Check a request against the checkpoint, which an API may lack, and tokenize it. Raises InputError."""
    kind = config.model.kind
    check_task(request, kind, list(config.talker.spk_id))
    if kind == "Base" and not files:
        raise refusal(request, "voice", "you have no such voice. Keep one with POST /v1/audio/voices")
    recording = None
    transcript = []
    if files:
        key = (owner, hashlib.sha256(files[0]).digest(), request.x_vector_only_mode)
        samples = np.pad(decode_recording(files[0]), (0, int(_SILENCE_SECONDS * RATE)))
        recording = Recording(samples, key)
        if not request.x_vector_only_mode:
            transcript = template.transcript(request.ref_text or "")
    instructions = []
    if request.instructions and config.model.takes_instructions:
        instructions = template.instructions(request.instructions)
    language, preset = _voice(config, request)
    scripts = []
    for part in split(request.prompt, request.language, each_sentence=request.timestamps):
        role, words = template.speech(part)
        scripts.append(Script(instructions, role, transcript, words, language, preset, part))
    seed = request.seed or 0
    model_rate = config.codec.output_sample_rate
    return Speech(
        request,
        scripts,
        _sampling(config, request),
        kind == "VoiceDesign",
        recording,
        SoundFile(request.output_format, model_rate, request.sample_rate, request.speed, model_name, seed),
        np.random.default_rng(seed),
        request.expected_frames,
    )


def positions(config: Config, speech: Speech) -> int:
    """The most positions that the talker's cache holds for any one part."""
    before = 0  # the rows of what a part goes on from
    if speech.recording:
        before = math.ceil(len(speech.recording.samples) / config.codec.encode_downsample_rate)
    most = 0
    for script in speech.scripts:
        frames = speech.request.max_new_tokens or most_frames(script.text)
        most = max(most, before + script.rows + max(frames, PROMPT_ROWS))
        if speech.designed:
            before = len(script.words) + frames
    return most


def _voice(config: Config, request: Qwen3TtsInput) -> tuple[int | None, int | None]:
    """The codes of the language and of the preset voice."""
    talker = config.talker
    language = request.language.lower()
    if language != "auto" and language not in talker.codec_language_id:
        raise refusal(request, "language", f"this checkpoint speaks {', '.join(talker.codec_language_id)}")
    if config.model.kind != "CustomVoice" or not talker.spk_id:
        return talker.codec_language_id.get(language), None
    voice = preset_for(request.voice, list(talker.spk_id))
    assert voice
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
