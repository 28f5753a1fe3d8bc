"""Splits a text into the parts that are spoken one after another, and tokenizes them. No torch here."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.families.qwen3_tts.config import ModelConfig
from inkmill.pipeline.networks.language.tokenizer import read_tokenizer

_PART_FRAMES = 750  # a minute; the model loses its place in much longer texts
_FRAMES_PER_LETTER = 0.85  # at 12.5 frames and about 15 letters a second
_FRAMES_PER_SYLLABLE = 3.0  # for the scripts in which a character is a syllable
# Where a part may end, best first: after a sentence, a clause, a word, or any character.
_BREAKS = (
    r"[.!?…]+[\"'”’»)]*\s+|[。！？]+[”」』）]*\s*|\n\s*",  # noqa: RUF001
    r"[,;:]\s+|[，、；：]",  # noqa: RUF001
    r"\s+",
    r"(?s).",
)


def expected_frames(text: str) -> int:
    """About how many frames it takes to say a text."""
    return math.ceil(_frames(text)) + 6


def split(text: str) -> list[str]:
    """Split a text into as few parts as possible. Together they hold every word, in order."""
    parts = [""]
    frames = 0.0
    for piece in _pieces(text.strip(), _BREAKS):
        frames += _frames(piece)
        if frames > _PART_FRAMES:
            parts.append("")
            frames = _frames(piece)
        parts[-1] += piece
    return [part.strip() for part in parts if part.strip()]


def _pieces(text: str, breaks: Sequence[str]) -> Iterator[str]:
    if _frames(text) <= _PART_FRAMES:
        yield text
        return
    start = 0
    for stop in [*(match.end() for match in re.finditer(breaks[0], text)), len(text)]:
        yield from _pieces(text[start:stop], breaks[1:])
        start = stop


def _frames(text: str) -> float:
    syllables = sum(unicodedata.east_asian_width(character) == "W" for character in text)
    return syllables * _FRAMES_PER_SYLLABLE + (len(text) - syllables) * _FRAMES_PER_LETTER


class Template:
    """The chat turns that the model was trained on. Marks are placed by id, so a typed mark is only text."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        definition = json.loads(read_tokenizer(checkpoint, "").to_str())
        self._tokenizer = Tokenizer.from_str(json.dumps(definition | {"added_tokens": []}))
        self._open = config.im_start_token_id
        self._close = config.im_end_token_id

    def instructions(self, text: str) -> list[int]:
        return self._turn("user", text)

    def speech(self, text: str) -> tuple[list[int], list[int]]:
        """The three tokens that open the assistant's turn, and the words to say."""
        ids = [*self._turn("assistant", text), self._open, *self._encode("assistant\n")]
        return ids[:3], ids[3:-5]

    def transcript(self, text: str) -> list[int]:
        return self._turn("assistant", text.strip())[3:-2]

    def _turn(self, role: str, text: str) -> list[int]:
        return [self._open, *self._encode(f"{role}\n{text}"), self._close, *self._encode("\n")]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)
