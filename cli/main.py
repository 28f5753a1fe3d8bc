"""The entry point. Each command is a module whose `register(subparsers)` sets the function to run."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from inkmill.infra.errors import Misconfigured, Unavailable, Unreachable
from inkmill.pipeline.errors import SetupError

COMMANDS = (
    "up",
    "api",
    "worker",
    "generate",
    "batch",
    "jobs",
    "groups",
    "files",
    "voices",
    "loras",
    "status",
    "usage",
    "me",
    "keys",
    "compare",
    "calibrate",
    "doctor",
    "migrate",
)
MISCONFIGURED = 2  # the exit code for a fault that a restart cannot cure
INTERRUPTED = 130  # the exit code after Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="inkmill", description="A self-hosted service for generating pictures and speech."
    )
    parser.add_argument("--version", action="version", version=f"inkmill {version('inkmill')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        importlib.import_module(f"inkmill.cli.commands.{name}").register(subparsers)
    args = parser.parse_args(words or ["--help"])
    try:
        return int(args.run(args))
    except (Misconfigured, SetupError) as error:
        return complain(error)
    except Unavailable as outage:
        return complain(Unreachable(f"{outage} {outage.cause}"))
    except KeyboardInterrupt:
        return INTERRUPTED


def complain(error: Exception) -> int:
    """Print the error, and return the exit code for it."""
    print(f"inkmill: {error}", file=sys.stderr)
    return 1 if isinstance(error, Unreachable) else MISCONFIGURED
