"""Lays out what the talker reads. Each row is the sum of a text vector and a code vector."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inkmill.pipeline.families.qwen3_tts.config import ModelConfig
from inkmill.pipeline.families.qwen3_tts.talker import Talker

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
    rows: Tensor  # read before the first frame
    trailing: Tensor  # one row, which is added to the input of each later frame


def lay_out(config: ModelConfig, talker: Talker, script: Script, recorded: Recorded | None) -> Prompt:
    """All the words come first, and then the sound so far. Fed a word a frame, long speech speeds up."""
    codec = config.talker_config
    marks = [config.tts_pad_token_id, config.tts_bos_token_id, config.tts_eos_token_id]
    opening_ids = script.instructions + script.role
    word_ids = script.transcript + script.words
    embedded = talker.embed_text(marks + opening_ids + word_ids)
    pad, begin, end, opening, words = embedded.split([1, 1, 1, len(opening_ids), len(word_ids)])
    words = torch.cat([words, end])

    tags = [codec.codec_nothink_id, codec.codec_think_bos_id, codec.codec_think_eos_id]
    if script.language is not None:
        tags = [codec.codec_think_id, codec.codec_think_bos_id, script.language, codec.codec_think_eos_id]
    if script.preset is not None:
        tags.append(script.preset)
    controls = talker.embed_controls([*tags, codec.codec_pad_id, codec.codec_bos_id])
    voice, code_pad, code_begin = controls.split([len(tags), 1, 1])
    if recorded and recorded.speaker is not None:
        voice = torch.cat([voice, recorded.speaker[None]])
    rows = [opening, voice + pad, code_pad + begin, words + code_pad, code_begin + pad]
    if recorded and recorded.frames is not None:
        rows.append(recorded.frames + pad)
    return Prompt(torch.cat(rows), pad)
