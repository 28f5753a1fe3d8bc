"""The engine that a worker steps: each step makes the next 80 ms of every speech in the batch."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from pydantic import JsonValue

from inkmill.pipeline.device.cache import Cache
from inkmill.pipeline.device.gpus import gib
from inkmill.pipeline.device.operations import operation
from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.engine import Engine, Frame, Provenance, Sample, Task
from inkmill.pipeline.errors import GenerationError, InputError
from inkmill.pipeline.families.qwen3_tts.cloning import Cloner
from inkmill.pipeline.families.qwen3_tts.config import Config
from inkmill.pipeline.families.qwen3_tts.frames import FrameMaker, Spoken
from inkmill.pipeline.families.qwen3_tts.prompt import Prompt, Recorded, lay_out
from inkmill.pipeline.families.qwen3_tts.request import FRAME_COST, Qwen3TtsInput
from inkmill.pipeline.families.qwen3_tts.talker import Sampling
from inkmill.pipeline.families.qwen3_tts.task import Speech, SpeechTask, positions, prepare
from inkmill.pipeline.families.qwen3_tts.text import Template

_VOCODER_BYTES = 2**23  # more than an utterance's share of the vocoder, at the published size
_REMEDY = "Use a shorter recording or a smaller max_new_tokens."
_SUSTAINED = 0.5  # of the warm-up's speed, once there are long caches, prompts and the host's work


@dataclass(eq=False)
class SpeechEngine(Engine):
    """Qwen3-TTS on one device."""

    config: Config
    template: Template
    frames: FrameMaker
    cloner: Cloner | None
    cache: Cache
    provenance: Provenance
    graphs: bool
    model_name: str
    token_budget: int = 1
    streams: int = 1
    memory_bytes: int = 0
    pace: float = 1.0

    def warm_up(self) -> None:
        with operation(self.frames.talker.device, "Try again."):
            if self.graphs:
                self._warm_up_graphs()
            prompt = Prompt([(0, 0)] * 8)
            sampling = Sampling(1, 50, 1, 50, 1)
            self.frames([self.frames.open(prompt, None, sampling, 1, np.random.default_rng(0))])
            self.pace = min(self.frames.seconds_for(1) for _ in range(2)) / FRAME_COST

    def _warm_up_graphs(self) -> None:
        """It also finds how many listeners this device can keep supplied."""
        codec = self.config.codec
        self.frames.record_graphs(self.token_budget)
        if self.cloner:
            for seconds in (1, 3):
                self.cloner.study(np.zeros(seconds * codec.input_sample_rate, np.float32), False)
        played_seconds = self.token_budget * codec.encode_downsample_rate / codec.input_sample_rate
        frame_seconds = min(self.frames.seconds_for(self.token_budget) for _ in range(2))
        self.streams = math.ceil(_SUSTAINED * played_seconds / frame_seconds)

    def prepare(
        self, request: Mapping[str, JsonValue], files: Sequence[bytes], *, owner: str, indexes: Sequence[int]
    ) -> SpeechTask:
        parsed = Qwen3TtsInput.model_validate(request)
        speech = prepare(self.config, self.template, parsed, files, owner, self.model_name)
        needed = positions(self.config, speech)
        row_bytes = math.prod(self.config.talker.cache_row) * self.frames.talker.dtype.itemsize
        memory_bytes = needed * row_bytes + _VOCODER_BYTES
        remedy = "Use a shorter ref_text or a smaller max_new_tokens."
        most = self.config.talker.max_position_embeddings
        if needed > most:
            message = f"This job needs {needed:,} positions, and the model has {most:,}. {remedy}"
            raise InputError(message, param="input.max_new_tokens", code="does_not_fit")
        if memory_bytes > self.memory_bytes:
            message = (
                f"This job needs {gib(memory_bytes)} beside the model, and the "
                f"{self.provenance.device} has {gib(self.memory_bytes)} for jobs. {remedy}"
            )
            raise InputError(message, param="input.max_new_tokens", code="does_not_fit")
        return SpeechTask(speech, memory_bytes)

    def start(self, task: Task) -> None:
        speech = cast(SpeechTask, task).speech
        with self._charged(speech):
            recording = speech.recording
            if self.cloner and recording:
                study = partial(self.cloner.study, recording.samples, speech.request.x_vector_only_mode)
                speech.recorded = self.cache.get(recording.key, study)
            self._begin_part(speech)

    def step(self, samples: Sequence[Sample]) -> None:
        speeches = cast(Sequence[Speech], samples)
        for speech in speeches:
            if not speech.utterance:
                with self._charged(speech):
                    self._begin_part(speech)
        with operation(self.frames.talker.device, _REMEDY):
            frames = self.frames([speech.utterance for speech in speeches if speech.utterance])
        if not all(frame.finite for frame in frames if frame):
            raise GenerationError(
                "The model's output was not a number (NaN or infinity), so there is no sound. Try another "
                "seed. If every job does this, the checkpoint is damaged.",
                code="not_finite",
            )
        for speech, frame in zip(speeches, frames, strict=True):
            if frame:
                self._advance(speech, frame)

    def finish(self, sample: Sample) -> Frame:
        speech = cast(Speech, sample)
        if speech.failure:
            raise speech.failure
        return speech

    def release(self, task: Task) -> None:
        speech = cast(SpeechTask, task).speech
        speech.utterance = None
        speech.recorded = None

    def _begin_part(self, speech: Speech) -> None:
        talker = self.frames.talker
        if speech.lead_in:
            codes = upload(torch.tensor(speech.lead_in), talker.device)
            speech.recorded = Recorded(None, talker.codebooks(codes))
        prompt = lay_out(self.config.model, speech.scripts[0], speech.recorded)
        speech.utterance = self.frames.open(
            prompt, speech.recorded, speech.sampling, speech.tokens_left, speech.random
        )

    def _advance(self, speech: Speech, frame: Spoken) -> None:
        utterance = speech.utterance
        assert utterance
        speech.gpu_seconds += frame.gpu_seconds
        said_all = frame.codes[0] == self.config.talker.codec_eos_token_id
        if not (said_all or utterance.is_at_limit):
            utterance.move_on()
            speech.codes.append(frame.codes)
            speech.step = min(len(speech.codes), speech.steps - 1)
            speech.file.add(frame.samples)
            return
        speech.utterance = None
        speech.end_part(said_all)

    @contextmanager
    def _charged(self, speech: Speech) -> Iterator[None]:
        """For work that is bound by the host's launches."""
        began = time.perf_counter()
        with operation(self.frames.talker.device, _REMEDY):
            yield
        speech.gpu_seconds += time.perf_counter() - began
