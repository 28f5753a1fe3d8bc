"""Reads a Qwen tokenizer, which is kept either whole or as its vocabulary and merges. No torch here."""

from pydantic import BaseModel
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.errors import SetupError

TokenChunks = list[tuple[int, ...]]  # The tokens before each picture, and then those after the last.

# How every Qwen tokenizer splits text into words, before it merges their bytes.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Mark(BaseModel):
    content: str
    special: bool = False


class _Settings(BaseModel):
    added_tokens_decoder: dict[int, _Mark]


def read_tokenizer(checkpoint: Checkpoint, folder: str) -> Tokenizer:
    """`folder` is where the checkpoint keeps it, such as `processor/`. Raises SetupError."""
    checkpoint.fetch(f"{folder}tokenizer*.json", f"{folder}vocab.json", f"{folder}merges.txt")
    place = checkpoint.folder / folder
    try:
        if checkpoint.has(f"{folder}tokenizer.json"):
            return Tokenizer.from_file(str(place / "tokenizer.json"))
        tokenizer = Tokenizer(models.BPE.from_file(str(place / "vocab.json"), str(place / "merges.txt")))
    except Exception as error:  # The library raises nothing narrower.
        raise SetupError(f"The tokenizer in {place} cannot be loaded: {error}") from error
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    marks = checkpoint.read(f"{folder}tokenizer_config.json", _Settings).added_tokens_decoder
    for index, mark in sorted(marks.items()):
        tokenizer.add_tokens([AddedToken(mark.content, special=mark.special, normalized=False)])
        if tokenizer.token_to_id(mark.content) != index:
            raise SetupError(f"The tokenizer in {place} has a gap in its ids, before {mark.content}.")
    return tokenizer


def without_marks(tokenizer: Tokenizer) -> Tokenizer:
    """A twin that knows no added tokens, so that a mark which a user types is only text."""
    twin = Tokenizer(tokenizer.model)
    twin.normalizer = tokenizer.normalizer
    twin.pre_tokenizer = tokenizer.pre_tokenizer
    return twin
