"""Decides what each of a sheet's columns is for, and refuses one that would be left unread by mistake."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from inkmill.cli.batch.columns import (
    AROUND,
    FILE_NAME,
    NOTE,
    is_picture_heading,
    media_stems,
    names_media,
    probably_meant,
    recognise,
)
from inkmill.cli.batch.table import Record
from inkmill.cli.inputs.flags import Fields
from inkmill.cli.remote import Mistake, say

# The field that each heading names, for one model. A column of the user's own has None.
Meanings = dict[str, str | None]


def read_headings(
    records: Sequence[Record],
    declared: Mapping[str | None, Fields],
    columns: Sequence[str],
    folder: Path,
    notes: Collection[str] = (),
) -> dict[str | None, Meanings]:
    """Work out the headings for each model. One that only another of the models knows is left out.

    `columns` are the values of --column, and `notes` are headings known to be the user's own. Raises Mistake.
    """
    headings = list(dict.fromkeys(heading for record in records for heading, _ in record.cells))
    assigned = dict.fromkeys(notes, NOTE) | _assigned(columns, headings, declared)
    known: dict[str | None, Meanings] = {}
    for model, fields in declared.items():
        names = {heading: assigned.get(heading) or recognise(heading, fields) for heading in headings}
        usable = (*fields, *AROUND, FILE_NAME)
        known[model] = {heading: name for heading, name in names.items() if name in usable}
    own = [heading for heading in headings if not any(heading in names for names in known.values())]
    unknown = [heading for heading in own if heading not in assigned]
    stems = media_stems(folder)
    for fields in declared.values():
        _refuse_unread_files(records, unknown, fields, stems)
        _refuse_near_misses(unknown, fields)
    if titled := [heading for heading in unknown if heading.strip()]:
        say(
            "Not fields of this model, so only copied to the manifest and the jobs' metadata: "
            f"{', '.join(map(repr, titled))}. "
            "--column takes one for a field."
        )
    return {model: {**dict.fromkeys(own), **names} for model, names in known.items()}


def _assigned(
    columns: Sequence[str], headings: list[str], declared: Mapping[str | None, Fields]
) -> dict[str, str]:
    """The field that --column gives to each heading."""
    fields = {name: field for each in declared.values() for name, field in each.items()}
    names = {*fields, *AROUND, FILE_NAME, NOTE} - {"model"}
    assigned = {}
    for column in columns:
        title, _, name = column.partition("=")
        name = (name or title).strip().lower()
        if name not in names:
            name = recognise(name, fields) or name
        matching = [heading for heading in headings if heading.strip().lower() == title.strip().lower()]
        if not matching:
            raise Mistake(f"--column is {column!r}, but no column has the heading {title!r}.")
        if name not in names:
            raise Mistake(f"--column is {column!r}, but the fields are {', '.join(sorted(names))}.")
        assigned.update(dict.fromkeys(matching, name))
    return assigned


def _refuse_unread_files(
    records: Sequence[Record], unknown: Sequence[str], fields: Fields, stems: set[str]
) -> None:
    takers = [name for name, field in fields.items() if field.is_file]
    for record in records:
        for heading, cell in record.cells:
            if heading not in unknown:
                continue
            is_stem = is_picture_heading(heading) and str(cell).lower() in stems
            if is_stem or names_media(heading, cell):
                use = "use them, once each has its extension" if is_stem else "use them"
                raise Mistake(
                    f"The column {heading!r} names files, such as {str(cell)[:60]!r} on line {record.line}, "
                    f"but nothing would read them. Add {_flag(heading, next(iter(takers), 'FIELD'))} "
                    f"to {use}, {_flag(heading, FILE_NAME)} if they name the results, "
                    f"or {_flag(heading, NOTE)} to leave them unread."
                )


def _refuse_near_misses(unknown: Sequence[str], fields: Fields) -> None:
    for heading in unknown:
        if name := probably_meant(heading, fields):
            raise Mistake(
                f"The column {heading!r} is not a field. Did you mean {name}? "
                f"Add {_flag(heading, name)} if so, or else {_flag(heading, NOTE)}."
            )


def _flag(heading: str, name: str) -> str:
    return f"--column {shlex.quote(f'{heading.strip()}={name}')}"
