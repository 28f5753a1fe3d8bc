"""What the commands that call a service share: its address, and how they report."""

import argparse
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence

from tqdm import tqdm

from inkmill.cli.flags import Subparsers
from inkmill.client import Client, Group, InkmillError, Job
from inkmill.client.files import is_url
from inkmill.client.transport import DEFAULT_URL

Handler = Callable[[argparse.Namespace], int]
Action = Callable[[Client, argparse.Namespace], int]
RETRY_SECONDS = 2  # Someone is waiting at a terminal, and a wrong --url should fail at once.
PATIENT_RETRY_SECONDS = 120  # A command that waits for jobs outlasts a restart of the service, or a quota.
ASK_THE_OPERATOR = "`inkmill status` shows an operator why."
# Controls, line breaks, overrides of direction and surrogates. Joiners stay: Persian and emoji need them.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Mistake(Exception):
    """Bad input that the user must correct. Nothing was submitted."""


def add_address(parser: argparse.ArgumentParser) -> None:
    # With no default, either may stand before or after an action such as `show`.
    for flag, meaning in (
        ("--url", f"The service. Default: INKMILL_URL, or {DEFAULT_URL}."),
        ("--api-key", "Default: INKMILL_API_KEY."),
    ):
        parser.add_argument(flag, default=argparse.SUPPRESS, help=meaning)


def add_action(
    subparsers: Subparsers, name: str, summary: str, run: Action, retry_seconds: float = RETRY_SECONDS
) -> argparse.ArgumentParser:
    """Add a command that calls the service, and that can print its answer as JSON."""
    parser = subparsers.add_parser(name, help=summary)
    add_address(parser)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.set_defaults(run=connected(run, retry_seconds))
    return parser


def connected(action: Action, retry_seconds: float = RETRY_SECONDS) -> Handler:
    @reporting
    def run(args: argparse.Namespace) -> int:
        with connect(args, retry_seconds) as client:
            return action(client, args)

    return run


def local_path(text: str) -> str:
    """Check the value of `-o`. Otherwise `s3://bucket/x` would become a local folder named `s3:`."""
    if is_url(text):
        raise argparse.ArgumentTypeError(
            f"it is {text[:200]!r}, but should be a path on this machine. "
            "To have outputs kept in the service's store under your own names, use --destination"
        )
    return text


def address(args: argparse.Namespace) -> tuple[str | None, str | None]:
    return getattr(args, "url", None), getattr(args, "api_key", None)


def connect(args: argparse.Namespace, retry_seconds: float = RETRY_SECONDS) -> Client:
    return Client(*address(args), retry_seconds=retry_seconds)


def reporting(handler: Handler) -> Handler:
    """Turn a command's expected failures into one message and an exit code: 2 for bad input, or else 1."""

    @functools.wraps(handler)
    def run(args: argparse.Namespace) -> int:
        try:
            return handler(args)
        except BrokenPipeError:  # as in `inkmill jobs | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except OSError as error:
            say(f"inkmill: {error.filename}: {error.strerror}." if error.filename else f"inkmill: {error}")
            return 1
        except (Mistake, InkmillError) as error:
            say(f"inkmill: {error}")
            return 2 if isinstance(error, Mistake) or getattr(error, "status", 0) in (400, 413) else 1

    return run


def say(message: str) -> None:
    """Write to standard error, above any progress bar."""
    tqdm.write("\n".join(map(printable, message.split("\n"))), sys.stderr)


def printable(text: str) -> str:
    """Remove control characters, because a prompt may hold escape codes that a terminal would obey."""
    return _CONTROLS.sub(" ", text)


def wait_explainer() -> Callable[[Job], None]:
    """An `on_poll` that says, once for each model, that its jobs wait because it failed to load."""
    first: dict[str, Job] = {}  # Polls may come from several threads, so one call both asks and notes.

    def explain(job: Job) -> None:
        if job.progress.model_not_loaded and first.setdefault(job.model, job) is job:
            say(f"The model {job.model} failed to load, so its jobs wait. {ASK_THE_OPERATOR}")

    return explain


def describe_group(group: Group) -> str:
    state = "closed" if group.closed else "open"
    counts = ", ".join(f"{count:,} {status}" for status, count in group.counts.items() if count)
    return printable(f"Group {group.name} ({'ended' if group.ended else state}): {counts}.")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_deleted(ids: Sequence[str], as_json: bool) -> None:
    print(json.dumps({"deleted": ids}) if as_json else f"Deleted {', '.join(ids)}.")


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [header, *(["-" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
