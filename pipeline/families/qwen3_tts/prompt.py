"""Lays out what the talker reads. Each row is the sum of a text vector and a code vector."""

from dataclasses import dataclass, field

from torch import Tensor

from inkmill.pipeline.families.qwen3_tts.config import ModelConfig
from inkmill.pipeline.families.qwen3_tts.talker import NO_CODE

CONTROL_ROWS = 12  # the most rows that a prompt has beside its instructions, words and recorded frames


@dataclass(frozen=True)
class Recorded:
    """The sound that a part goes on from: a recording to clone, or a designed voice's last part."""

    speaker: Tensor | None
    frames: Tensor | None = None  # the vectors of its codes, unless only the speaker's vector is used
    vocoder_cache: Tensor | None = None  # the vocoder's past, once it has played those codes
    vocoder_history: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values() if tensor is not None)


@dataclass(frozen=True)
class Script:
    """One part of a job, as tokens."""

    instructions: list[int]
    role: list[int]
    transcript: list[int]  # of the sound that it goes on from
    words: list[int]
    language: int | None
    preset: int | None
    text: str

    @property
    def rows(self) -> int:
        """The most rows that its prompt has, apart from one for each recorded frame."""
        return len(self.instructions) + len(self.transcript) + len(self.words) + CONTROL_ROWS


@dataclass(frozen=True)
class Prompt:
    """What is read before the first frame. Its last row is that frame's input."""

    ids: list[tuple[int, int]]  # each row's token and code
    vectors: dict[int, Tensor] = field(default_factory=dict)  # of sound, added from each of these rows on


def lay_out(config: ModelConfig, script: Script, recorded: Recorded | None) -> Prompt:
    """All the words come first, and then the sound so far. Fed a word a frame, long speech speeds up."""
    codec = config.talker_config
    pad = config.tts_pad_token_id
    tags = [codec.codec_nothink_id, codec.codec_think_bos_id, codec.codec_think_eos_id]
    if script.language is not None:
        tags = [codec.codec_think_id, codec.codec_think_bos_id, script.language, codec.codec_think_eos_id]
    if script.preset is not None:
        tags.append(script.preset)
    words = [config.tts_bos_token_id, *script.transcript, *script.words, config.tts_eos_token_id]

    ids = [(token, NO_CODE) for token in script.instructions + script.role]
    ids += [(pad, tag) for tag in tags]
    vectors = {}
    if recorded and recorded.speaker is not None:
        vectors[len(ids)] = recorded.speaker[None]
        ids.append((pad, NO_CODE))
    ids += [(token, codec.codec_pad_id) for token in words]
    ids.append((pad, codec.codec_bos_id))
    if recorded and recorded.frames is not None:
        vectors[len(ids)] = recorded.frames
        ids += [(pad, NO_CODE)] * len(recorded.frames)
    return Prompt(ids, vectors)
