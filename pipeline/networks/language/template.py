"""Turns a conversation into the encoder's tokens, in such a way that what a user typed is only ever text."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.networks.language.tokenizer import TokenChunks, without_marks

_TURN_MARKS = ("<|im_start|>", "<|im_end|>")
_PICTURE_MARKS = ("<|vision_start|>", "<|vision_end|>")


class Template:
    """Qwen's ChatML, written out here because the picture models were not trained on the chat template.

    Marks are placed by id. Each stretch between two marks is tokenized whole, as it would be in the full
    string, by a tokenizer that knows no marks. So ordinary prompts keep their ids, and a typed mark is text.
    """

    def __init__(self, tokenizer: Tokenizer, sees_pictures: bool = True) -> None:
        added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        needed = _TURN_MARKS + _PICTURE_MARKS if sees_pictures else _TURN_MARKS
        missing = [mark for mark in needed if mark not in added]
        if missing:
            raise SetupError(f"The model's tokenizer lacks {', '.join(missing)}.")
        self._open, self._close, *self._picture_marks = (added[mark] for mark in needed)
        self.stop_tokens = {self._close, added.get("<|endoftext|>", self._close)}
        self._with_marks = tokenizer
        self._without_marks = without_marks(tokenizer)

    def turn(self, role: str, text: str) -> tuple[int, ...]:
        return (self._open, *self._text(f"{role}\n{text}"), self._close, *self._text("\n"))

    def chat(self, turns: Sequence[tuple[str, str]], captions: Sequence[str]) -> TokenChunks:
        """A conversation of (role, text), up to where the answer would begin.

        The last turn opens with a picture for each of `captions`, which is the text before that picture.
        """
        *earlier, (role, prompt) = turns
        ids = [token for speaker, said in earlier for token in self.turn(speaker, said)] + [self._open]
        text = f"{role}\n"
        chunks = []
        for caption in captions:
            before, after = self._picture_marks
            chunks.append((*ids, *self._text(text + caption), before))
            ids = [after]
            text = ""
        ending = (self._close, *self._text("\n"), self._open, *self._text("assistant\n"))
        return [*chunks, (*ids, *self._text(text + prompt), *ending)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._with_marks.decode(list(ids), skip_special_tokens=True))

    def _text(self, text: str) -> list[int]:
        ids: list[int] = self._without_marks.encode(text, add_special_tokens=False).ids
        return ids
