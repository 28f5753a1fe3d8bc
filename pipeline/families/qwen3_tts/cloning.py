"""Studies a recording, so that the talker can go on in its voice."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from inkmill.pipeline.families.qwen3_tts.frames import FrameMaker
from inkmill.pipeline.families.qwen3_tts.prompt import Recorded
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.networks.audio.mimi import MimiEncoder
from inkmill.pipeline.networks.audio.speaker import SpeakerEncoder
from inkmill.pipeline.networks.audio.vocoder import MAX_FRAMES


@dataclass(frozen=True)
class Cloner:
    speaker_encoder: SpeakerEncoder
    mimi: MimiEncoder
    frames: FrameMaker

    def study(self, recording: NDArray[np.float32], speaker_only: bool) -> Recorded:
        talker = self.frames.talker
        vocoder = self.frames.vocoder
        samples = torch.from_numpy(recording).to(talker.device)
        speaker = self.speaker_encoder(samples).to(talker.dtype)
        if speaker_only:
            return Recorded(speaker)
        codes = self.mimi(samples)
        # The new speech goes on from the recording, so the vocoder plays that first, unheard.
        cache = vocoder.new_cache()
        history = speaker.new_zeros(1, vocoder.history_size)
        for start in range(0, len(codes), MAX_FRAMES):
            _, history = vocoder(
                codes[None, start : start + MAX_FRAMES], Places.of([cache], [start]), history
            )
        return Recorded(speaker, talker.codebooks(codes), cache, history[0])
