"""Reads a field's value from text, as it is typed in a shell or saved by a spreadsheet in any locale."""

import json
import re
import unicodedata
from decimal import Decimal
from pathlib import Path

from inkmill.client.files import is_file
from inkmill.client.schema import Field

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SAME_AS = {"jpg": "jpeg"}
_LINK = re.compile(r"(?i)(https?://|data:|job:|file:file_)|[a-z0-9+/_=\s-]{200,}\Z")
_NUMBER = re.compile(r"(?P<sign>[+-]?)(?P<digits>[0-9.,]*[0-9][.,]?)(?:[eE](?P<exponent>[+-]?[0-9]{1,3}))?")
_GROUPING_MARK = re.compile("(?<=[0-9])[ _'\N{RIGHT SINGLE QUOTATION MARK}](?=[0-9]{3}(?![0-9]))")


def parse_value(field: Field, text: str, folder: Path) -> object:
    """Read the value of a field. For a list of anything but numbers, read one item.

    Raises ValueError, whose message completes a sentence that begins "FIELD is TEXT, ".
    """
    bare = text.strip()
    if field.is_file:
        return _file(bare, folder)
    if field.choices:
        meant = _SAME_AS.get(bare.lower(), bare.lower())
        return next((choice for choice in field.choices if str(choice).lower() == meant), bare)
    if field.takes_numbers:
        return _numbers(field, bare)
    if field.type in ("integer", "number"):
        return parse_number(bare, whole=field.type == "integer", maximum=field.maximum)
    if field.type == "boolean":
        if bare.lower() not in _TRUTHS:
            raise ValueError("but should be true or false")
        return _TRUTHS[bare.lower()]
    if field.parts and not bare.startswith(("{", "[")):
        return _object(field, bare, folder)
    if field.type == "object":
        try:
            return json.loads(bare)
        except ValueError:
            raise ValueError("but should be JSON") from None
    return text


def parse_number(text: str, *, whole: bool, maximum: float | None = None) -> int | float:
    """Read a number whose decimal mark may be a point or a comma. The field's type and range decide."""
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").removeprefix("'")
    match = _NUMBER.fullmatch(_GROUPING_MARK.sub("", plain)) if len(plain) < 60 else None
    candidates = _candidates(match["digits"]) if match else []
    if not match or not candidates:
        raise ValueError(f"but should be a {'whole ' if whole else ''}number")
    if match["exponent"]:
        candidates = [candidates[0].scaleb(int(match["exponent"]))]
        if whole and int(candidates[0].as_tuple().exponent) > 0:
            raise ValueError("which has lost its last digits. Format the column as text and write them all")
    candidates = [-candidate if match["sign"] == "-" else candidate for candidate in candidates]
    if whole and not (candidates := [candidate for candidate in candidates if candidate == int(candidate)]):
        raise ValueError("but should be a whole number")
    candidates = [
        candidate for candidate in candidates if maximum is None or candidate <= maximum
    ] or candidates[:1]
    if len(candidates) > 1 and (whole or "," in text):
        one, other = (f"{candidate.normalize():f}" for candidate in candidates)
        raise ValueError(f"which could mean {one} or {other}. Write one of those")
    return int(candidates[0]) if whole else float(candidates[0])


def _numbers(field: Field, text: str) -> object:
    """Read `0,1,2,5`, or `1; 0,5` with decimal commas. Some fields also take a single number."""
    pieces = re.split(r"[;|\n]" if re.search(r"[;|\n]", text) else ",", text.strip("[]"))
    whole = field.type == "integer"
    numbers = [parse_number(piece.strip(), whole=whole) for piece in pieces if piece.strip()]
    is_single = len(pieces) == len(numbers) == 1 and not field.is_list and not text.startswith("[")
    return numbers[0] if is_single else numbers


def _candidates(digits: str) -> list[Decimal]:
    """List the numbers that the digits may mean. The one with a decimal mark comes first."""
    found: list[Decimal] = []
    for point, group in (".,", ",.") if "." in digits else (",.", ".,"):
        whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{2,3}})*[{group}][0-9]{{3}})"
        if re.fullmatch(rf"{whole}(?:[{point}][0-9]*)?", digits):
            found.append(Decimal(digits.replace(group, "").replace(point, ".")))
    return list(dict.fromkeys(found))


def _object(field: Field, text: str, folder: Path) -> dict[str, object]:
    """Read an object from its values between colons, as in `ink:0.8`."""
    value = {}
    for part, piece in zip(field.parts, text.split(":", len(field.parts) - 1), strict=False):
        try:
            value[part.name] = parse_value(part, piece.strip(), folder)
        except ValueError as fault:
            raise ValueError(f"whose {part.name} is {piece[:60]!r}, {fault}") from None
    return value


def _file(text: str, folder: Path) -> Path | str:
    for spelling in (text, text.strip('"').replace("\\", "/")):  # the second is Windows' "Copy as path"
        path = folder / (Path.home() / spelling[2:] if spelling.startswith("~/") else spelling)
        if is_file(str(path)):
            return path
    if _LINK.match(text):
        return text
    raise ValueError(f"but there is no such file in {folder.resolve()}")
