"""Makes a flag for each setting in `infra/settings/`, and reads the settings from flags and variables."""

import argparse
from collections.abc import Collection
from typing import Any, TypeAlias

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import ENV_PREFIX, LIST, Section
from inkmill.pipeline.device.gpus import has_gpu

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

SECTIONS = [base for base in Settings.__bases__ if issubclass(base, Section)]


class _AddToList(argparse.Action):
    def __call__(self, parser: object, args: argparse.Namespace, text: object, flag: object = None) -> None:
        earlier = getattr(args, self.dest, None)
        setattr(args, self.dest, f"{earlier},{text}" if earlier else text)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown_default(field: FieldInfo) -> str | None:
    return str(field.default) if field.default and not field.default_factory else None


def add_settings(parser: argparse.ArgumentParser, listed: Collection[type[Section]]) -> None:
    """Accept every flag, so that processes can share one command line. Only `listed` appear in the help."""
    parser.epilog = f"Each setting is also an environment variable: --redis-url is {ENV_PREFIX}REDIS_URL."
    parser.allow_abbrev = False
    for section in SECTIONS:
        group = parser.add_argument_group(section.__doc__)
        for name, field in section.model_fields.items():
            default = f" Default: {shown_default(field)}." if shown_default(field) else ""
            text = f"{field.description}{default}" if section in listed else argparse.SUPPRESS
            if field.annotation is bool:
                group.add_argument(flag(name), action="store_true", default=argparse.SUPPRESS, help=text)
            else:
                metavar = name.rpartition("_")[2].upper()
                action = _AddToList if LIST in field.metadata else "store"
                group.add_argument(
                    flag(name), action=action, metavar=metavar, default=argparse.SUPPRESS, help=text
                )


def read_settings(args: argparse.Namespace, **overrides: object) -> Settings:
    """A flag wins over its variable. Raises Misconfigured, which never quotes a value: it may be secret."""
    given = {name: value for name, value in vars(args).items() if name in Settings.model_fields} | overrides
    # A setting with two variables must be passed under the first one's name, or that variable would win.
    spelt: dict[str, Any] = {
        ENV_PREFIX.lower() + name if _aliased(name) else name: value for name, value in given.items()
    }
    try:
        return Settings(**spelt)
    except ValidationError as failure:
        error = failure.errors()[0]
        rule = error["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
        if not error["loc"]:
            raise Misconfigured(f"{rule}.") from None
        name = str(error["loc"][0]).lower().removeprefix(ENV_PREFIX.lower())
        raise Misconfigured(f"{flag(name)} (or {ENV_PREFIX}{name.upper()}) {rule}.") from None


def _aliased(name: str) -> bool:
    return Settings.model_fields[name].validation_alias is not None


def calls_for_sandbox(settings: Settings) -> bool:
    """Whether no model is named and there is no GPU, so that the miniature stands in for the default."""
    if settings.model or settings.models or settings.family or settings.upstream:
        return False
    return settings.device == "cpu" or not has_gpu()
