"""Turns a prompt into the encoder's tokens, in such a way that the prompt is only ever text."""

import json
from collections.abc import Sequence

from tokenizers import Tokenizer

from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.families.qwen_image_21.config import MAX_POSITIONS
from inkmill.pipeline.pictures.sizes import Size

_SYSTEM = "system\nComprehend and analyze the provided prompt."
_MARKS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")


class Template:
    """The raw template that the model was trained on, which is not the tokenizer's chat template.

    Marks are placed by id. Each stretch between two marks is tokenized whole, as it would be in the full
    string, by a tokenizer that knows no marks. So ordinary prompts keep their ids, and a typed mark is text.
    """

    def __init__(self, tokenizer_json: str) -> None:
        definition = json.loads(tokenizer_json)
        added = {token["content"]: token["id"] for token in definition["added_tokens"]}
        if missing := [mark for mark in _MARKS if mark not in added]:
            raise SetupError(f"The model's tokenizer lacks {', '.join(missing)}.")
        self._open, self._close, self._open_image, self._close_image = (added[mark] for mark in _MARKS)
        self._full = Tokenizer.from_str(tokenizer_json)
        self.stop_tokens = {self._close, added.get("<|endoftext|>", self._close)}
        plain: dict[str, object] = {"added_tokens": [], "truncation": None, "padding": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(definition | plain))
        # The encoder reads this turn, and the transformer does not.
        self.system = (self._open, *self._text(_SYSTEM), self._close, *self._text("\n"))
        self._ending = (self._close, *self._text("\n"), self._open, *self._text("assistant\n"))

    def stretches(self, prompt: str, references: int) -> list[tuple[int, ...]]:
        """The tokens before each reference, and then those after the last."""
        stretches = []
        mark, text = self._open, "user\n"
        for number in range(1, references + 1):
            space = " " if number > 1 else ""
            stretches.append((mark, *self._text(f"{text}{space}<image{number}>"), self._open_image))
            mark, text = self._close_image, ""
        return [*stretches, (mark, *self._text(text + (prompt or " ")), *self._ending)]

    def chat(self, turns: Sequence[tuple[str, str]], references: int) -> list[tuple[int, ...]]:
        """Like `stretches`, for a conversation of (role, text). The pictures open the last turn."""
        *earlier, (role, prompt) = turns
        stretches, newline = [], self._text("\n")
        ids = [
            token
            for speaker, said in earlier
            for token in (self._open, *self._text(f"{speaker}\n{said}"), self._close, *newline)
        ] + [self._open]
        text = f"{role}\n"
        for _ in range(references):
            stretches.append((*ids, *self._text(text), self._open_image))
            ids, text = [self._close_image], ""
        return [*stretches, (*ids, *self._text(text + prompt), *self._ending)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._full.decode(list(ids), skip_special_tokens=True))

    def _text(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids


def check_positions(stretches: Sequence[Sequence[int]], references: Sequence[Size], param: str) -> None:
    """The target stands at the position after the prefix, and the model knows none past its last."""
    text = sum(map(len, stretches))
    images = sum(reference.positions for reference in references)
    if text + images >= MAX_POSITIONS:
        beside = f", and the references take {images:,} positions" if images else ""
        raise InputError(
            f"{param} comes to {text:,} tokens with its template{beside}, but together they must stay "
            f"under the model's {MAX_POSITIONS:,} positions. Shorten it.",
            param=param,
            code="prompt_too_long",
        )
