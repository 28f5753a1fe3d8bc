"""Splits a file's text into records, after finding its format, its separator and its header."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inkmill.cli.batch.columns import names_media, recognise
from inkmill.cli.batch.template import Template
from inkmill.cli.inputs.flags import Fields
from inkmill.cli.inputs.later_fields import LATER_IN_SOME_FAMILY
from inkmill.cli.remote import Mistake
from inkmill.client.files import is_file

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)  # Excel reads such a first line.
# A table that was copied from a chat has a fence around it.
_CODE_FENCE = re.compile(r"\A```\w*$|^```\s*\Z", re.MULTILINE)
_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum|average", re.IGNORECASE)
_HEADER_WITHIN = 30  # Titles and notes may stand above the header, so this many records are searched.


@dataclass(frozen=True, order=True)
class Place:
    """Where a row stands: on a line of a file, or among the pictures of a folder."""

    line: int
    picture: str | None = None

    def __str__(self) -> str:
        return f"picture {self.picture!r}" if self.picture else f"line {self.line}"

    def describe(self, message: str) -> str:
        place = str(self)
        return f"{place[0].upper()}{place[1:]}: {message}"


@dataclass(frozen=True)
class Record:
    """One row as the file has it, before its cells have been understood."""

    line: int
    cells: list[tuple[str, object]]  # Each cell comes after its column's heading.
    fault: str | None = None
    picture: str | None = None  # Its file's name, if the sheet is a folder.

    @property
    def place(self) -> Place:
        return Place(self.line, self.picture)


@dataclass(frozen=True)
class Header:
    separator: str
    line: int
    headings: list[str]
    known: int  # How many of the headings name a field.


def read_table(text: str, path: Path, fields: Fields, template: Template | None = None) -> list[Record]:
    """Read JSON, a sheet with a header, or else one prompt a line. Raises Mistake."""
    suffix = path.suffix.lower()
    text = _CODE_FENCE.sub("", text)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        records = list(_from_json(text, fields))
    elif template:
        records = list(_from_sheet(text, _header_for(template, text, fields))) if text.strip() else []
    elif header := _find_header(text, fields, expected=suffix in (".csv", ".tsv")):
        records = list(_from_sheet(text, header))
        if header.separator == _NO_SEPARATOR:
            _refuse_files_in_prompts(records, path.parent)
    elif suffix in (".csv", ".tsv") and text.strip():
        beginning = text.strip().splitlines()[0][:60]
        raise Mistake(
            f'{path.name} has no header with a "prompt" column; it begins {beginning!r}. '
            "Add one, give --prompt, or name the file .txt if each line is a prompt."
        )
    else:
        lines = enumerate(text.split("\n"), 1)
        records = [Record(number, [("prompt", line.strip())]) for number, line in lines if line.strip()]
        _refuse_flags(text)
        _refuse_files_in_prompts(records, path.parent)
    if not records:
        raise Mistake(f"{path.name} has no rows.")
    return records


def _refuse_flags(text: str) -> None:
    """Other tools' prompt files have lines of `--prompt "a kite" --steps 20`, which would be drawn."""
    if flag := re.search(r"(?<!\S)--[a-z][a-z_-]+(?![^\s=])", text):
        line = text.count("\n", 0, flag.start()) + 1
        raise Mistake(
            f"Line {line} holds {flag[0]}, but each whole line would be a prompt, flags and all. "
            "To set a field for each row, use a CSV with a column for it. "
            'If those words are meant, add a first line that says "prompt".'
        )


def _refuse_files_in_prompts(records: list[Record], folder: Path) -> None:
    """In `make it blue,out.png`, the picture is a second column that lacks its heading."""
    for record in records:
        for part in re.split(f"[{_SEPARATORS}]", str(record.cells[0][1])):
            name = part.strip(' "')
            if names_media("", name) and is_file(str(folder / name)):
                raise Mistake(
                    f"Line {record.line} names the file {name!r}, but nothing would read it: the whole line "
                    'would be a prompt. Use a CSV with the header "prompt,images", '
                    "or JSON if those words are meant."
                )


def _from_json(text: str, fields: Fields) -> Iterator[Record]:
    """Read JSON Lines, one JSON array, or objects that span lines."""
    decoder = json.JSONDecoder(strict=False, parse_constant=str)
    between = re.compile(r"(?:[\s,]+|(?:#|//).*)*")  # Spaces, commas and comments may separate the rows.
    body = text.rstrip()
    if body.lstrip().startswith("[") and body.endswith("]"):
        body = body.replace("[", " ", 1)[:-1]
    start = end = 0
    line = 1
    while (gap := between.match(body, end)) and gap.end() < len(body):
        line += body.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(body, start)
        except (ValueError, RecursionError) as fault:
            raise Mistake(f"The row on line {line} is not valid JSON: {fault}.") from None
        value = {"prompt": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            yield Record(line, [], "it should be a JSON object")
        elif value:
            nested = value.pop("input") if isinstance(value.get("input"), dict) else {}
            exact = {name: f"input.{name}" for name in fields.keys() & LATER_IN_SOME_FAMILY}
            yield Record(line, [*value.items(), *((exact.get(name, name), nested[name]) for name in nested)])


def _find_header(text: str, fields: Fields, *, expected: bool) -> Header | None:
    """Try each separator, and choose the record that names `prompt` and the most other fields."""
    declared = _SEPARATOR_HINT.match(text)
    candidates = []
    for separator in declared[1] if declared else _SEPARATORS:
        with suppress(Mistake):
            widths = _widths(text, separator)
            for place, (line, cells) in enumerate(itertools.islice(_split(text, separator), _HEADER_WITHIN)):
                names = [recognise(cell, fields) for cell in cells]
                known = len(set(names) - {None})
                # In a list of prompts, a line such as "prompt, polite service" is no header.
                heads_a_grid = len(cells) > 1 and len(widths) > 1 and set(widths) == {len(cells)}
                plausible = expected or known > 1 or (place == 0 and (separator == "\t" or heads_a_grid))
                if "prompt" in names and plausible:
                    candidates.append(
                        Header(separator if len(cells) > 1 else _NO_SEPARATOR, line, cells, known)
                    )
    return max(candidates, key=lambda it: (it.known, it.separator != _NO_SEPARATOR, -it.line), default=None)


def _header_for(template: Template, text: str, fields: Fields) -> Header:
    """With no `prompt` to look for, it is the first record that names the most of what is wanted."""
    declared = _SEPARATOR_HINT.match(text)
    ranked = []
    for separator in declared[1] if declared else _SEPARATORS:
        with suppress(Mistake):
            for line, cells in itertools.islice(_split(text, separator), bool(declared), _HEADER_WITHIN):
                known = len({recognise(cell, fields) for cell in cells} - {None})
                rank = (len(set(filter(template.reads, cells))), bool(known), -line, len(cells))
                ranked.append(
                    (rank, Header(separator if len(cells) > 1 else _NO_SEPARATOR, line, cells, known))
                )
    if not ranked:
        raise Mistake("The sheet's header cannot be read. Look for a double quote that is not closed.")
    return max(ranked, key=lambda pair: pair[0])[1]


def _widths(text: str, separator: str) -> list[int]:
    """How many cells each of the first records has. It is empty if they cannot be split so."""
    with suppress(Mistake):
        return [len(cells) for _, cells in itertools.islice(_split(text, separator), _HEADER_WITHIN)]
    return []


def _from_sheet(text: str, header: Header) -> Iterator[Record]:
    width = len(header.headings)
    for line, cells in _split(text, header.separator):
        if line <= header.line or cells == header.headings:  # Files that were joined repeat their header.
            continue
        fault = None
        if any(cell.strip() for cell in cells[width:]):
            fault = (
                f"it has {len(cells)} cells, but the header has {width}. "
                f"Put double quotes around text that holds {header.separator!r}"
            )
        elif width > 1 and _TOTALS.fullmatch(cells[0].strip()):
            fault = f"it begins {cells[0]!r}, like a row of totals. Delete it, or reword it if it is meant"
        yield Record(line, list(zip(header.headings, map(str.strip, cells), strict=False)), fault)


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The records that are not empty, each with the line that it begins on."""
    csv.field_size_limit(2**31 - 1)  # A cell may be a data URL.
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 0
    for cells in reader:
        source = "".join(lines[start : reader.line_num])
        if '"' in source:
            cells = _mend_quotes(source, cells, separator, start + 1)
        if any(cell.strip() for cell in cells):
            yield start + 1, cells
        start = reader.line_num


def _mend_quotes(source: str, cells: list[str], separator: str, line: int) -> list[str]:
    """Correct the csv module's reading of a record whose quotes break the rules, or refuse the record.

    The module drops the quotes of `"OPEN" on a sign`, and lets a stray quote swallow whole rows.
    """
    mark = re.escape(separator)
    cell = rf'(?: *+"(?:[^"]|"")*+" *+| *+(?:[^"{mark}\n][^{mark}\n]*+)?)'
    if re.fullmatch(rf"{cell}(?:{mark}{cell})*+\n?", source):
        return cells
    bare = source.removesuffix("\n").split(separator)
    if "\n" in source.removesuffix("\n") or any(part.count('"') % 2 for part in bare):
        raise Mistake(f'Line {line} has a double quote that is not closed. Write "" for one inside quotes.')
    return [part[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', part) else part for part in bare]
