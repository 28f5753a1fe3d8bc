"""Turns a file's records into requests, and reports all the faults in the file at once."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import NoReturn, cast

from inkmill.cli.batch.columns import AROUND, FILE_NAME, recognise
from inkmill.cli.batch.defaults import share_out
from inkmill.cli.batch.headings import Meanings, read_headings
from inkmill.cli.batch.table import Place, Record
from inkmill.cli.batch.template import SPREADSHEET_ERROR, Template
from inkmill.cli.inputs.flags import Fields, imply_from_suffix
from inkmill.cli.inputs.values import parse_value
from inkmill.cli.remote import Mistake, say
from inkmill.client import APIError
from inkmill.client.files import is_file
from inkmill.client.flows import Options
from inkmill.client.records import Json
from inkmill.client.schema import Field

_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class Row:
    """The request that one record stands for."""

    place: Place
    input: Json
    options: Options
    notes: Json  # The cells of the user's own columns.
    stem: str  # What its files are called, less their suffixes.
    key: str  # The same request has the same key, wherever it stands in the file.

    @property
    def shown_input(self) -> Json:
        return dict(json.loads(json.dumps(self.input, default=str)))

    @property
    def paths(self) -> list[Path]:
        """The local files that it sends."""
        lists = (value if isinstance(value, list) else [value] for value in self.input.values())
        return [item.resolve() for items in lists for item in items if isinstance(item, Path)]


def read_rows(
    records: list[Record],
    fields_of: Callable[[str | None], Fields],
    folder: Path,
    flags: Iterable[tuple[str, object]],
    options: Options,
    columns: Sequence[str] = (),
    template: Template | None = None,
) -> list[Row]:
    """Turn records into rows. Raises Mistake.

    `flags` and `options` fill in what a row leaves out. Paths are relative to `folder`, and `columns` are
    the values of --column.
    """
    headings = {heading for record in records for heading, _ in record.cells}
    quoted = {heading for heading in headings if template and template.reads(heading)}
    naming = {heading for heading in headings - quoted if recognise(heading, {}) == "model"}
    models = [_cell(record, naming) or options.get("model") for record in records]
    declared = _declared(records, models, fields_of)
    known, defaults = share_out(flags, declared)
    words = _read_as_words(template, headings, declared) if template else set()
    meanings = read_headings(records, declared, columns, folder, words)
    rows: list[Row] = []
    faults: list[tuple[Place, str]] = []
    repeats: Counter[str] = Counter()
    stems: dict[str, Place] = {}
    file_digest = cache(lambda path: hashlib.sha256(path.read_bytes()).hexdigest())
    for number, (record, model) in enumerate(zip(records, models, strict=True), 1):
        fields = declared[model]
        try:
            values, notes = _values(record, meanings[model], fields | AROUND, folder, template)
            name = values.pop(FILE_NAME, None)
            stem = _chosen_stem(name, record, values, fields) if name else _usual_stem(number, values)
            if stem.lower() in stems:
                raise ValueError(f"{stems[stem.lower()]} has the file name {stem!r} too")
            stems[stem.lower()] = record.place
        except ValueError as fault:
            faults.append((record.place, f"{fault}."))
            continue
        own = {each: values.pop(each) for each in AROUND if each in values}
        # A flag for another model's field is no part of the key, so changing it does not run this row again.
        request = [known[model] | values, own.get("model", options.get("model")), name]
        values = defaults[model] | values
        # The same picture in another place is another row.
        if options.get("destination") or "destination" in own:
            request += [options.get("destination"), own.get("destination")]
        if store_folder := options.get("destination"):
            usual = stem + _suffix(values, fields)
            own["destination"] = f"{store_folder.rstrip('/')}/{own.get('destination', usual)}"
        around = cast(Options, options | own)
        digest = hashlib.sha256(json.dumps(request, sort_keys=True, default=file_digest).encode()).hexdigest()
        repeats[digest] += 1
        rows.append(Row(record.place, values, around, notes, stem, f"{digest[:32]}-{repeats[digest]}"))
    if faults:
        refuse(faults)
    return rows


def refuse(faults: Sequence[tuple[Place, str]]) -> NoReturn:
    lines = [f"  {place}: {fault}" for place, fault in sorted(faults)[:_FAULTS_SHOWN]]
    if len(faults) > _FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - _FAULTS_SHOWN:,} more")
    count = "1 row needs" if len(faults) == 1 else f"{len(faults):,} rows need"
    raise Mistake("\n".join([f"Nothing was submitted, because {count} correcting:", *lines]))


def _read_as_words(template: Template, headings: set[str], declared: dict[str | None, Fields]) -> set[str]:
    """A column that the prompt quotes is no field, even under a heading like Background. Files stay files."""
    template.check(sorted(headings))
    fields = {name: field for each in declared.values() for name, field in each.items()}
    words = set()
    for heading in headings:
        name = recognise(heading, fields)
        if name == "prompt" and not template.reads(heading):
            say(f"--prompt takes the place of the column {heading!r}. Write {{{heading}}} in it to use both.")
        names_a_file = name == FILE_NAME or (name in fields and fields[name].is_file)
        if name == "prompt" or (template.reads(heading) and not names_a_file):
            words.add(heading)
    return words


def _cell(record: Record, headings: set[str]) -> str | None:
    return next((str(cell).strip() for heading, cell in record.cells if heading in headings and cell), None)


def _declared(
    records: list[Record], models: list[str | None], fields_of: Callable[[str | None], Fields]
) -> dict[str | None, Fields]:
    declared = {}
    faults: list[tuple[Place, str]] = []
    for model in dict.fromkeys(models):
        try:
            declared[model] = fields_of(model)
        except APIError as refusal:
            if refusal.param != "model" or not any(models):
                raise
            places = (record.place for record, named in zip(records, models, strict=True) if named == model)
            faults += [(place, refusal.message) for place in places]
    if faults:
        refuse(faults)
    return declared


def _values(
    record: Record, meanings: Meanings, fields: Fields, folder: Path, template: Template | None
) -> tuple[Json, Json]:
    if record.fault:
        raise ValueError(record.fault)
    values: Json = {"prompt": template.fill(record.cells)} if template else {}
    notes: Json = {}
    for place, (heading, cell) in enumerate(record.cells, 1):
        if cell is None or cell == "":
            continue
        if heading not in meanings:
            raise ValueError(f"{heading.strip()} is {str(cell)[:60]!r}, but its model has no such field")
        if (name := meanings[heading]) is None:
            if not heading.strip() and any(title.strip() for title, _ in record.cells[: place - 1]):
                raise ValueError(f"column {place} holds {str(cell)[:60]!r}, but has no heading")
            notes[heading.strip() or f"column {place}"] = cell
            continue
        if name == "output" and str(cell).lower() not in fields[name].choices:
            name = FILE_NAME  # In most sheets, a column called output holds a file's name.
        try:
            value = _value(fields[name], cell, folder) if name in fields else str(cell)
        except ValueError as fault:
            raise ValueError(f"{heading.strip()} is {str(cell)[:60]!r}, {fault}") from None
        if isinstance(value, list):
            values[name] = [*values.get(name, ()), *value]
        elif values.setdefault(name, value) != value:
            raise ValueError(f"two columns give different values for {name}")
    if "prompt" not in values:
        if "prompt" in (meanings.get(heading) for heading, _ in record.cells) and _has_file(values, fields):
            values["prompt"] = ""
        else:
            raise ValueError("it has no prompt")
    values = {name: values[name] for name in (*fields, FILE_NAME) if name in values}
    return values, notes


def _has_file(values: Json, fields: Fields) -> bool:
    return any(fields[name].is_file for name in values if name in fields)


def _value(field: Field, cell: object, folder: Path) -> object:
    if isinstance(cell, str) and SPREADSHEET_ERROR.fullmatch(cell):
        raise ValueError("which is a formula's error")
    parse = partial(parse_value, field, folder=folder)
    if not field.is_list or (field.takes_numbers and isinstance(cell, str | list)):
        value = parse(cell) if isinstance(cell, str) else cell
        return value.lower() if field.name == "priority" and isinstance(value, str) else value
    items = (
        _items(field, cell, folder) if isinstance(cell, str) else cell if isinstance(cell, list) else [cell]
    )
    return [parse(item) if isinstance(item, str) else item for item in items]


def _items(field: Field, cell: str, folder: Path) -> list[object]:
    """A list in one cell: JSON, or items between `|`, `;`, commas or line breaks."""
    if cell.startswith(("{", "data:")) or is_file(str(folder / cell)):
        return [cell]
    if cell.startswith("["):
        try:
            return list(json.loads(cell))
        except ValueError:
            raise ValueError("which is not a JSON list") from None
    # A URL may hold commas and semicolons of its own.
    marks = r"[|\n]|[;,]\s+|[;,](?=https?://|job:|file:)" if "://" in cell else r"[|\n;,]"
    if field.parts:  # A number, such as a LoRA's scale, may have a decimal comma.
        marks = r"[|\n;]|,(?![0-9])"
    return [item for item in re.split(marks, cell) if item.strip()]


def _suffix(values: Json, fields: Fields) -> str:
    settings = {name: values.get(name, field.default) for name, field in fields.items()}
    if settings.get("output") == "text":
        return ".txt"
    return f".{settings.get('output_format') or 'png'}".replace("jpeg", "jpg")


def _usual_stem(number: int, values: Json) -> str:
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", str(values["prompt"])[:200]).lower())
    return f"{number:04}-{'-'.join(words)[:40]}".rstrip("-")


def _chosen_stem(name: str, record: Record, values: Json, fields: Fields) -> str:
    """Return the name less its suffix. If the row names no format, the suffix sets it in `values`."""
    if re.search(r'[\x00-\x1f<>:"/\\|?*]|^\.', name) or len(name.encode(errors="replace")) > 200:
        raise ValueError(f"the file name {name[:60]!r} should be a short, plain name with no folder")
    if record.picture:  # Its suffix is already off, so the .jpg of `photo.jpg.webp` asks for no format.
        return name
    path = PureWindowsPath(name)
    try:
        return path.stem if imply_from_suffix(path.suffix, values, fields) else name
    except ValueError as clash:
        raise ValueError(f"the file name is {name!r}, but {clash}") from None
