"""Tokenizes what is to be said. No torch here."""

import json

from tokenizers import Tokenizer

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.families.qwen3_tts.config import ModelConfig
from inkmill.pipeline.networks.language.tokenizer import read_tokenizer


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
