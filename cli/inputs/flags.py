"""Commands whose flags include the model's input fields, which only the service knows."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from inkmill.cli.flags import Subparsers
from inkmill.cli.inputs.later_fields import fields_of
from inkmill.cli.inputs.values import parse_value
from inkmill.cli.remote import add_address, connect, reporting
from inkmill.client import APIError, Client, InkmillError, Unreachable
from inkmill.client.flows import Options
from inkmill.client.schema import Field

Fields = dict[str, Field]


class _Parser(argparse.ArgumentParser):
    """A parser that records its own flags, so that a model's field never takes one of their names."""

    def __init__(self, command: str) -> None:
        super().__init__(f"inkmill {command}", add_help=False, allow_abbrev=False)
        self.flags: set[str] = set()

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action:
        self.flags.update(flags)
        return super().add_argument(*flags, **options)


def add_command(
    subparsers: Subparsers,
    name: str,
    summary: str,
    declare: Callable[[argparse.ArgumentParser], None],
    run: Callable[[argparse.Namespace, Fields], int],
    *,
    mixes_models: bool = False,
) -> None:
    """Add a command that has a flag for each field of the model.

    `declare` adds the command's own arguments. `run` finds the model's values in `args.input`, and in
    `args.flags` each name and value in turn, even one that a repeated flag replaced.
    A command that `mixes_models` needs no model, and has the fields of them all.
    """

    @reporting
    def parse_and_run(outer: argparse.Namespace) -> int:
        parser = _Parser(name)
        add_address(parser)
        parser.add_argument("--model", help="Needed where the service has several.")
        early, rest = parser.parse_known_args(outer.words)
        parser.description = f"{summary[0].upper()}{summary[1:]}."
        parser.add_argument("-h", "--help", action="help", help="Show this, with the model's own fields.")
        parser.add_argument("--priority", choices=("high", "normal", "low"))
        parser.add_argument("--webhook", metavar="URL", help="Gets one signed POST when a job ends.")
        parser.add_argument(
            "--deadline-seconds", type=float, metavar="N", help="A job fails if it takes longer."
        )
        parser.add_argument("--group", metavar="NAME", help="A name of yours, for jobs that belong together.")
        parser.add_argument(
            "--destination",
            metavar="PATH",
            help="Where the service's store keeps the outputs for good. For a batch, it is a folder.",
        )
        declare(parser)
        try:
            with connect(early) as client:
                models = client.models() if mixes_models else []
                has_own = early.model or not models or any(model.default for model in models)
                own = model_fields(client, early.model) if has_own else {}
        except InkmillError as error:
            if not rest or {"-h", "--help"} & set(rest):
                parser.epilog = f"The model's own fields are flags too, but could not be listed. {error}"
                parser.parse_args(rest)
            if isinstance(error, Unreachable):
                raise Unreachable(
                    f"{error} Start a service with `inkmill up`, or name one with --url."
                ) from None
            raise
        # The chosen model's fields come first, so that no other model takes a short flag from it.
        declared = [fields_of(model) for model in models]
        merged = _fields_of_all(declared) | own
        fields = {name: _with_all_choices(field, declared) for name, field in merged.items()}
        _add_fields(parser, "the model's fields", [fields[name] for name in own], own)
        more = [field for name, field in fields.items() if name not in own]
        _add_fields(parser, "the fields of models that rows may name", more, fields)
        args = parser.parse_args(outer.words)
        args.flags = []
        for field in fields.values():
            if (given := getattr(args, f"input.{field.name}", None)) is not None:
                args.flags += [(field.name, value) for value in ([given] if field.is_list else given)]
        args.input = dict(args.flags)
        return run(args, fields)

    # No argument begins with a NUL, so this parser sees no flags and passes every argument on.
    parser = subparsers.add_parser(name, help=summary, add_help=False, prefix_chars="\0")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.set_defaults(run=parse_and_run)


def model_fields(client: Client, name: str | None) -> Fields:
    """The fields of that model, or of the service's only one. Raises APIError."""
    try:
        return fields_of(client.model(name))
    except APIError as refusal:
        if name is not None or refusal.code != "model_not_found":
            raise
        message = f"{refusal.message} Choose one with --model."
        raise APIError(message, refusal.status, refusal.code, "model") from None


def _fields_of_all(declared: Iterable[Fields]) -> Fields:
    """Of several fields with one name, it has the first that is available."""
    fields: Fields = {}
    for each in declared:
        for name, field in each.items():
            if name not in fields or not fields[name].available:
                fields[name] = field
    return fields


def _with_all_choices(field: Field, declared: Iterable[Fields]) -> Field:
    """One flag serves every model, so `--format` must read a picture's formats and a sound's."""
    if not field.choices:
        return field
    others = [choice for each in declared if field.name in each for choice in each[field.name].choices]
    return replace(field, choices=tuple(dict.fromkeys([*field.choices, *others])))


def job_options(args: argparse.Namespace) -> Options:
    return Options(
        model=args.model,
        priority=args.priority,
        webhook=args.webhook,
        deadline_seconds=args.deadline_seconds,
        group=args.group,
        destination=args.destination,
    )


def imply_from_suffix(suffix: str, values: dict[str, object], fields: Fields) -> bool:
    """Set the format that a file's extension stands for, and return whether it stands for one.

    Raises ValueError if `values` already ask for another format.
    """
    implied = suffix[1:].lower().replace("jpg", "jpeg")
    name, value = ("output", "text") if implied == "txt" else ("output_format", implied)
    if name not in fields or value not in fields[name].choices:
        return False
    if values.setdefault(name, value) != value:
        raise ValueError(f"{name} is {values[name]}")
    if name == "output_format" and values.get("output") == "text":
        raise ValueError("output is text")
    return True


def nickname(field: Field, fields: Fields) -> str | None:
    """Return a field's short name, if it is unambiguous: `image` for `images`, or `steps`.

    A field in `later_fields.py` never takes another's short name away.
    """
    short = field.name.removesuffix("s") if field.is_list else field.name.rpartition("_")[2]
    others = [other for other in fields.values() if other.name != field.name]
    if not field.exact_name_only:
        others = [other for other in others if not other.exact_name_only]
    has_rival = any(other.name.rpartition("_")[2] == short for other in others)
    return None if short == field.name or has_rival else short


def _add_fields(parser: _Parser, title: str, added: Iterable[Field], fields: Fields) -> None:
    """Give each of `added` the flags that are still free. A short one must be unique among `fields`."""
    taken = parser.flags
    group = parser.add_argument_group(title)
    writes = "output" in fields and "text" in fields["output"].choices
    if writes and "--text" not in taken:  # `--output` is where the result goes
        meaning = "Answer in words." if fields["output"].available else argparse.SUPPRESS
        group.add_argument("--text", dest="input.output", action="append_const", const="text", help=meaning)
        taken.add("--text")
    for field in sorted(added, key=lambda field: field.exact_name_only):
        names = [nickname(field, fields), field.name.replace("_", "-")]
        if field.name == "true_cfg_scale" and "guidance_scale" not in fields:
            names.append("guidance-scale")  # Most other tools call it so.
        flags = [f"--{name}" for name in names if name and f"--{name}" not in taken]
        if field.name == "prompt" or not flags:
            continue
        taken.update(flags)
        default = "" if field.default in (None, []) else f" Default: {field.default}."
        meaning = f"{field.description}{default}{' Repeatable.' if field.is_list else ''}".replace("%", "%%")
        group.add_argument(
            *([f"-{field.name}"] if len(field.name) == 1 else []),
            *flags,
            dest=f"input.{field.name}",
            action=_action(field),
            type=partial(_parse, field),
            metavar=_placeholder(field),
            help=meaning if field.available else argparse.SUPPRESS,  # if it is used, the service says why not
        )


def _action(field: Field) -> str:
    return "extend" if field.is_list and field.takes_numbers else "append"


def _placeholder(field: Field) -> str:
    if field.is_file:
        return "FILE"
    if field.takes_numbers:
        return "N,N,..."
    listed = "|".join(map(str, field.choices)) or ":".join(part.name.upper() for part in field.parts)
    return listed or {"string": "TEXT", "object": "JSON", "boolean": "true|false"}.get(field.type, "N")


def _parse(field: Field, text: str) -> object:
    try:
        return parse_value(field, text, Path())
    except ValueError as fault:
        raise argparse.ArgumentTypeError(f"it is {text[:200]!r}, {fault}") from None
