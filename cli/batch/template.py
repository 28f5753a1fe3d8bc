"""`--prompt`: one prompt for every row, in which `{Heading}` stands for that row's cell."""

import re
import unicodedata
from collections.abc import Collection

from inkmill.cli.remote import Mistake

SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!|NAME\?)")
_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    """A heading may be in any letter case. `{{` and `}}` stand for braces."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._names = {_key(part[1]): part[0] for part in _PART.finditer(text) if part[1]}

    def reads(self, heading: str) -> bool:
        return _key(heading) in self._names

    def check(self, headings: Collection[str]) -> None:
        present = set(map(_key, headings))
        if missing := [written for name, written in self._names.items() if name not in present]:
            raise Mistake(
                f"--prompt has {', '.join(missing)}, but the headings are {', '.join(map(repr, headings))}. "
                "Write {{ and }} for braces of your own."
            )

    def fill(self, cells: Collection[tuple[str, object]]) -> str:
        """It takes one pass, so braces in a cell stay as they are. Raises ValueError."""

        def replacement(part: re.Match[str]) -> str:
            if not part[1]:
                return part[0][0]
            given = (cell for heading, cell in cells if _key(heading) == _key(part[1]))
            texts = {str(cell) for cell in given if cell not in (None, "")}
            if len(texts) != 1:
                raise ValueError(
                    f"--prompt has {part[0]}, which is {'in two columns' if texts else 'empty'} here"
                )
            text = texts.pop()
            if SPREADSHEET_ERROR.fullmatch(text):
                raise ValueError(f"{part[1]} is {text!r}, which is a formula's error")
            return text

        return _PART.sub(replacement, self._text)


def _key(heading: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", heading).casefold().split())
