"""Splits a text into the parts that are spoken one after another, and judges how long they take."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import sentencex

# The model's languages, by their codes.
LANGUAGES = {
    "zh": "Chinese", "en": "English", "ja": "Japanese", "ko": "Korean", "de": "German",
    "fr": "French", "ru": "Russian", "pt": "Portuguese", "es": "Spanish", "it": "Italian",
}  # fmt: skip

# These tell whose abbreviations and ordinals to expect when no language is given. English wins a tie.
_COMMON_WORDS = {
    "en": "the|and|of|to|is|was|it|that|with|you",
    "de": "der|die|das|und|ist|nicht|am|zum|vom|ein|eine|mit|wir|ich|den",
    "fr": "le|la|les|et|est|des|une|du|dans|pas|il|je|nous",
    "es": "el|la|los|las|y|es|que|del|una|por|en|con",
    "it": "il|la|gli|e|è|che|di|una|per|non|con",
    "pt": "o|os|e|é|que|da|uma|não|em|com",
    "ru": "[\u0400-\u04ff]+",
}
_PART_FRAMES = 750  # a minute; the model loses its place in much longer texts
_FRAMES_PER_LETTER = 0.85  # at 12.5 frames and about 15 letters a second
_FRAMES_PER_SYLLABLE = 3.0  # for digits, and the scripts in which a character is a syllable
_SLOWEST = 3.5  # times the usual length
_PAUSE_FRAMES = 64  # 5 s, for a breath, a laugh or a drawn-out word
_MOST_FRAMES = 4096
_LIST_NUMBER = re.compile(r"(?:^|(?<=[.!?]\s))\d{1,3}\.\s+$")
_QUOTES = re.compile(r"[\"'“”„‘’«»「」『』()（）\[\]]")  # noqa: RUF001
# Where a sentence that is too long may be cut, best first: after a line, a clause, a word, or any character.
_BREAKS = (r"\n\s*", r"[,;:]\s+|[，、；：]", r"\s+", r"(?s).")  # noqa: RUF001


def expected_frames(text: str) -> int:
    """About how many frames it takes to say a text."""
    return math.ceil(_frames(text)) + 6


def most_frames(part: str) -> int:
    """More than the slowest speaker needs. A model that goes past it has missed its end code."""
    return min(math.ceil(_SLOWEST * _frames(part)) + _PAUSE_FRAMES, _MOST_FRAMES)


def split(text: str, language: str = "Auto", each_sentence: bool = False) -> list[str]:
    """As few parts as possible, or one for each sentence. Together they hold every word, in order."""
    text = text.strip()
    if _frames(text) <= _PART_FRAMES and not each_sentence:
        return [text]
    parts = [""]
    frames = 0.0
    for sentence in _sentences(text, language):
        if each_sentence:
            frames = math.inf
        for piece in _pieces(sentence, _BREAKS):
            frames += _frames(piece)
            # An emoji or a row of stars stays with its neighbour, so that every part has something to say.
            if frames > _PART_FRAMES and _has_words(piece) and _has_words(parts[-1]):
                parts.append("")
                frames = _frames(piece)
            elif frames == math.inf:
                frames = _frames(piece)
            parts[-1] += piece
    return [part.strip() for part in parts]


def _sentences(text: str, language: str) -> Iterator[str]:
    for sentence in _cut(text, _ends(text, language)):
        if _frames(sentence) <= _PART_FRAMES:
            yield sentence
        else:  # The splitter keeps a quotation whole, however long it is.
            yield from _cut(sentence, _ends(_QUOTES.sub(" ", sentence), language))


def _ends(text: str, language: str) -> list[int]:
    """Where the sentences end. The English rules have a say too, because they know initials best."""
    code = next((code for code, name in LANGUAGES.items() if name == language), None) or _guess_code(text)
    own, english = (set(accumulate(map(len, sentencex.segment(each, text)))) for each in (code, "en"))
    ends = []
    for start, end in pairwise([0, *sorted(own & english)]):
        number = _LIST_NUMBER.search(text[start:end])  # It belongs to the item that follows it.
        ends.append(start + number.start() if number else end)
    return ends


def _guess_code(text: str) -> str:
    return max(_COMMON_WORDS, key=lambda code: len(re.findall(rf"(?i)\b(?:{_COMMON_WORDS[code]})\b", text)))


def _pieces(text: str, breaks: Sequence[str]) -> Iterator[str]:
    if _frames(text) <= _PART_FRAMES:
        yield text
        return
    for piece in _cut(text, [match.end() for match in re.finditer(breaks[0], text)]):
        yield from _pieces(piece, breaks[1:])


def _cut(text: str, places: Sequence[int]) -> list[str]:
    return [text[start:stop] for start, stop in pairwise([0, *places, len(text)]) if start < stop]


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def _frames(text: str) -> float:
    syllables = sum(each.isdigit() or unicodedata.east_asian_width(each) == "W" for each in text)
    return syllables * _FRAMES_PER_SYLLABLE + (len(text) - syllables) * _FRAMES_PER_LETTER
