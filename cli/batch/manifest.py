"""Writes a batch's results twice: exactly in JSON Lines, and as a CSV that is safe in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path

from inkmill.cli.batch.ledger import Entry, Ledger
from inkmill.cli.batch.rows import Row
from inkmill.client.files import write_whole
from inkmill.client.records import Json

# Where a formula could begin: at a cell's start, or where a spreadsheet with another separator splits it.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_EXACT_BELOW = 10**15  # Spreadsheets keep 15 digits of a number.


def write_manifests(folder: Path, rows: Sequence[Row], ledger: Ledger) -> None:
    results = [_result(row, ledger.entry(row)) for row in rows]
    write_whole(folder / "manifest.jsonl", "".join(f"{json.dumps(each)}\n" for each in results).encode())

    flat = [_flatten(result) for result in results]
    columns = list(dict.fromkeys(name for each in flat for name in each))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, columns))
    writer.writerows([inert(each.get(name)) for name in columns] for each in flat)
    # Without the byte order mark, Excel reads UTF-8 as a Windows code page.
    write_whole(folder / "manifest.csv", text.getvalue().encode("utf-8-sig", errors="replace"))


def inert(value: object) -> str:
    """A cell that no spreadsheet will run or round."""
    if isinstance(value, int | float):
        return f"'{value}" if abs(value) >= _EXACT_BELOW else str(value)
    if isinstance(value, list):
        value = " | ".join(item if isinstance(item, str) else json.dumps(item) for item in value)
    return "" if value is None else _FORMULA.sub("'", value if isinstance(value, str) else json.dumps(value))


def _result(row: Row, entry: Entry) -> Json:
    return {
        "line": row.place.line,
        "status": "not submitted" if entry.status == "new" else entry.status,
        "files": list(entry.files) if entry.status == "succeeded" else [],
        "model": entry.model or row.options.get("model"),
        "input": row.shown_input | ({} if entry.seed is None else {"seed": entry.seed}),
        **entry.written,
        "job_id": entry.job_id,
        "error": entry.error,
        "warnings": entry.warnings,
        "notes": row.notes,
    }


def _flatten(result: Json) -> Json:
    flat: Json = {}
    for name, value in result.items():
        for inner, cell in value.items() if isinstance(value, dict) else [(name, value)]:
            flat[f"{name}.{inner}" if inner in flat else inner] = cell
    return flat
