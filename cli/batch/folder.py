"""A folder of pictures as a sheet, with a row for each."""

import re
from collections import Counter
from pathlib import Path

from inkmill.cli.batch.columns import FILE_NAME, PICTURE_SUFFIX
from inkmill.cli.batch.table import Record
from inkmill.cli.inputs.flags import Fields
from inkmill.cli.remote import Mistake, say
from inkmill.client.records import Json


def read_folder(folder: Path, fields: Fields, flags: Json) -> list[Record]:
    """Each picture is a reference, or with `--strength` or a model that cannot edit, the `init_image`."""
    paths = sorted(path for path in folder.absolute().iterdir() if not path.name.startswith("."))
    pictures = [
        path for path in paths if path.is_file() and re.fullmatch(rf"(?i)\.({PICTURE_SUFFIX})", path.suffix)
    ]
    if not pictures:
        raise Mistake(f"The folder {folder} holds no pictures.")
    if others := sorted(set(paths) - set(pictures)):
        say(
            f"Left out, as no pictures: {len(others):,}, such as {others[0].name!r}. Subfolders are not read."
        )
    edits = "images" in fields and fields["images"].available
    varies = "init_image" in fields and (not edits or ("strength" in flags and "init_image" not in flags))
    if not (edits or varies):
        raise Mistake(f"{folder} is a folder of pictures, but this model takes none.")
    stems = Counter(path.stem.lower() for path in pictures)
    records = []
    for number, path in enumerate(pictures, 1):
        name = path.stem if stems[path.stem.lower()] == 1 else f"{path.stem}_{path.suffix[1:]}"
        cells: list[tuple[str, object]] = [(FILE_NAME, name)]
        if varies:
            cells.append(("init_image", str(path)))
        if not varies or (edits and fields["images"].required and "images" not in flags):
            cells.append(("images", [str(path), *map(_absolute, flags.get("images", ()))]))
        records.append(Record(number, cells, picture=path.name))
    return records


def _absolute(link: object) -> str:
    return str(link.absolute() if isinstance(link, Path) else link)
