"""Decides which of a sheet's models each flag is meant for."""

from collections.abc import Iterable, Mapping

from inkmill.cli.inputs.flags import Fields
from inkmill.cli.remote import Mistake
from inkmill.client.records import Json
from inkmill.client.schema import Field

Shares = dict[str | None, Json]


def share_out(
    flags: Iterable[tuple[str, object]], declared: Mapping[str | None, Fields]
) -> tuple[Shares, Shares]:
    """For each model, the flags whose field it has, and those of them that it is sent. Raises Mistake."""
    known: Shares = {model: {} for model in declared}
    sent: Shares = {model: {} for model in declared}
    for name, value in flags:
        having = {model: fields[name] for model, fields in declared.items() if name in fields}
        if not having:
            raise Mistake(f"A flag sets {name}, but no row's model has that field.")
        meant = _of_its_kind(value, having)
        for model in meant:
            known[model][name] = value
        able = [model for model in meant if having[model].available]
        for model in able or meant:  # If none can use it, the service says why not.
            sent[model][name] = value
    return known, sent


def _of_its_kind(value: object, having: Mapping[str | None, Field]) -> list[str | None]:
    """Fields with no choice in common only share a name, as a picture's format and a sound's do."""
    kind = {choice for field in having.values() if value in field.choices for choice in field.choices}
    if not kind:
        return list(having)
    return [model for model, field in having.items() if not field.choices or kind & set(field.choices)]
