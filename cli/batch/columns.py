"""Works out which field a column's heading names."""

import difflib
import re
import unicodedata
from pathlib import Path

from inkmill.cli.inputs.flags import Fields, nickname
from inkmill.cli.inputs.later_fields import LATER_IN_SOME_FAMILY
from inkmill.client.schema import read_fields

FILE_NAME = "filename"
NOTE = "note"  # With this in place of a field, --column says that a column is the user's own.
# The columns that stand around a job's input, with their JSON types.
_AROUND_INPUT = {
    "model": "string",
    "priority": "string",
    "webhook": "string",
    "deadline_seconds": "number",
    "metadata": "object",
}
# Sheets often have columns of their own with these headings, so only --column takes one for the request's.
_ON_REQUEST = {"destination": "string"}
AROUND = read_fields(
    {"properties": {name: {"type": kind} for name, kind in (_AROUND_INPUT | _ON_REQUEST).items()}}
)
_SAME_AS = {"output": FILE_NAME, "outputfile": FILE_NAME, "guidancescale": "true_cfg_scale"}
PICTURE_SUFFIX = "a?png|jpe?g|jfif|webp|gif|bmp|tiff?|hei[cf]|avif"
_MEDIA_FILE = re.compile(
    r"^(data:(image|audio)/|job:job_|file:file_)"
    rf"|\.({PICTURE_SUFFIX}|wav|mp3|flac|ogg|opus|m4a|aac)"
    r"""(["'\]\s]*$|[?#|;,\n])""",
    re.IGNORECASE,
)
_PICTURE_HEADING = re.compile(r"(?<![a-z])(photo|picture|image|img)s?(?![a-z])", re.IGNORECASE)


def recognise(heading: str, fields: Fields) -> str | None:
    """The field or option that `heading` names, in any letter case and spacing. Lists may be numbered."""
    # An older sheet may have a column of its own that reads like a newer field: `quality`, `Exact size` or
    # `temperature`. So such a field answers only to a heading that nobody writes by chance.
    exact = heading.strip().removeprefix("input.")
    if exact in fields and exact in LATER_IN_SOME_FAMILY and re.search("[._]", heading):
        return exact
    fields = _loosely_named(fields)
    key = _key(heading[:100])
    for name in (*fields, *_AROUND_INPUT, FILE_NAME):
        if key == _key(name):
            return name
    for field in fields.values():
        names = (_key(field.name), _key(nickname(field, fields) or field.name))
        if (key.rstrip("0123456789") if field.is_list else key) in names:
            return field.name
    meant = "prompt" if key == "prompts" else _SAME_AS.get(key)
    return meant if meant in (*fields, FILE_NAME) else None


def probably_meant(heading: str, fields: Fields) -> str | None:
    """The field that an unknown heading seems to misspell, or None if the column is the user's own."""
    fields = _loosely_named(fields)
    names = {_key(short): f.name for f in fields.values() for short in (f.name, nickname(f, fields)) if short}
    key = _key(re.sub(r"\(.*", "", heading[:100]))
    close = difflib.get_close_matches(key, names, n=1, cutoff=0.75)
    words = [field.name for field in fields.values() if len(key) > 2 and key in field.name.split("_")]
    return names[close[0]] if close else next(iter(words), None)


def names_media(heading: str, cell: object) -> bool:
    """Whether a cell names a picture or a recording. A link with no extension is known by its heading."""
    if isinstance(cell, list):
        return any(names_media(heading, item) for item in cell)
    text = str(cell)
    if text.startswith(("http://", "https://")) and is_picture_heading(heading):
        return True
    return bool(_MEDIA_FILE.search(text))


def media_stems(folder: Path) -> set[str]:
    """The names of the pictures and recordings in a folder, in lower case and less their extensions."""
    return {path.stem.lower() for path in folder.glob("*.*") if _MEDIA_FILE.search(path.name)}


def is_picture_heading(heading: str) -> bool:
    return bool(_PICTURE_HEADING.search(heading))


def _loosely_named(fields: Fields) -> Fields:
    return {name: field for name, field in fields.items() if not field.exact_name_only}


def _key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", heading).lower())
