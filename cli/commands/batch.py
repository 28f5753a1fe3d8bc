"""`inkmill batch`: one job for each row of a file."""

import argparse
import asyncio
import sys
from functools import cache, partial
from pathlib import Path

from inkmill.cli.batch.folder import read_folder
from inkmill.cli.batch.group import BatchCanceled, cancel_batch, close_group, open_group
from inkmill.cli.batch.ledger import Ledger
from inkmill.cli.batch.manifest import write_manifests
from inkmill.cli.batch.rows import Row, read_rows
from inkmill.cli.batch.run import Batch, check_rows
from inkmill.cli.batch.table import Record, read_table
from inkmill.cli.batch.template import Template
from inkmill.cli.flags import Subparsers
from inkmill.cli.inputs.decoding import add_encoding, decode
from inkmill.cli.inputs.flags import Fields, add_command, job_options, model_fields
from inkmill.cli.main import INTERRUPTED
from inkmill.cli.remote import PATIENT_RETRY_SECONDS, Mistake, address, connect, local_path, print_json, say
from inkmill.client import APIError, AsyncClient
from inkmill.client.flows import Options

_MAX_FILE_BYTES = 100_000_000


def register(subparsers: Subparsers) -> None:
    add_command(subparsers, "batch", "run one job for each row of a file", _declare, _run, mixes_models=True)


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        nargs="?",
        help="CSV, TSV, JSON Lines, one prompt a line, or a folder of pictures; `-` is stdin.",
    )
    parser.add_argument(
        "--prompt", type=Template, metavar="TEXT", help="For every row. {Heading} stands for that row's cell."
    )
    parser.add_argument("-o", "--output", type=_folder, metavar="DIR", help="Run again with it to resume.")
    parser.add_argument("--check", action="store_true", help="Print the checked rows, and submit nothing.")
    parser.add_argument(
        "--cancel", action="store_true", help="Cancel the unfinished jobs of the batch in -o."
    )
    add_encoding(parser)
    parser.add_argument("--parallel", type=int, default=64, metavar="N", help="Unfinished jobs. Default: 64.")
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="HEADING[=FIELD]",
        help="Take one of the sheet's own columns for a field, as in Photo=images, "
        "or keep it out of the request, as in Photo=note. Repeatable.",
    )
    parser.set_defaults(priority="low")


def _folder(text: str) -> Path:
    return Path(local_path(text))


def _run(args: argparse.Namespace, fields: Fields) -> int:
    if not args.output and (args.cancel or not args.check):
        raise Mistake("Name a folder for the results with -o DIR.")
    if args.output and args.output.is_file():
        raise Mistake(f"-o is {args.output}, which is a file, but should be a folder.")
    if args.cancel:
        with connect(args) as client:
            cancel_batch(client, args.output)
        return 0
    if not args.file:
        raise Mistake("Name the file that holds the rows.")
    if args.parallel < 1:
        raise Mistake(f"--parallel is {args.parallel}, but should be at least 1.")
    with connect(args) as client:
        fields_of = cache(partial(model_fields, client))
        if args.file.is_dir():
            table = _read_folder(args, fields_of(args.model))
        else:
            text = decode(_read(args.file), args.file.name, args.encoding)
            table = read_table(text, args.file, fields, args.prompt)
        rows = read_rows(
            table, fields_of, args.file.parent, args.flags, job_options(args), args.column, args.prompt
        )
    if args.check:
        asyncio.run(_check(args, rows))
        print_json([{"input": row.shown_input, **_given(row.options)} for row in rows])
        return 0
    with Ledger(args.output) as ledger:
        try:
            asyncio.run(_work(args, rows, ledger))
        except KeyboardInterrupt:
            say(
                "Interrupted. Submitted jobs go on, and the same command collects them and runs the rest. "
                "With --cancel, it cancels them."
            )
            return INTERRUPTED
        except APIError as refusal:
            if refusal.code != "group_closed":
                raise
            return _stopped("Its group was closed", rows, ledger)
        except BatchCanceled:
            return _stopped("It was canceled", rows, ledger)
        finally:
            if ledger.started:
                write_manifests(args.output, rows, ledger)
        failed = sum(ledger.entry(row).status != "succeeded" for row in rows)
    retry = " The same command tries the others again." if failed else ""
    say(f"{len(rows) - failed:,} of {len(rows):,} rows succeeded.{retry}")
    print(args.output / "manifest.csv")
    return 1 if failed else 0


def _read_folder(args: argparse.Namespace, fields: Fields) -> list[Record]:
    if not args.prompt:
        raise Mistake(f"{args.file} is a folder. Say what to do with its pictures with --prompt.")
    if args.output and args.output.resolve() == args.file.resolve():
        raise Mistake(
            "-o is the folder of the pictures, where results would be taken for more. Name another."
        )
    return read_folder(args.file, fields, args.input)


def _stopped(cause: str, rows: list[Row], ledger: Ledger) -> int:
    left = sum(not ledger.entry(row).job_id for row in rows)
    say(f"{cause}, so {left:,} of {len(rows):,} rows were not submitted.")
    return 1


async def _check(args: argparse.Namespace, rows: list[Row]) -> None:
    async with AsyncClient(*address(args), retry_seconds=PATIENT_RETRY_SECONDS) as client:
        await check_rows(client, rows)


async def _work(args: argparse.Namespace, rows: list[Row], ledger: Ledger) -> None:
    async with AsyncClient(*address(args), retry_seconds=PATIENT_RETRY_SECONDS) as client:
        unsent = [row for row in rows if ledger.entry(row).status in ("new", "failed", "canceled")]
        await check_rows(client, unsent)
        with connect(args, PATIENT_RETRY_SECONDS) as blocking:
            group = open_group(blocking, args.output, args.group)
            say(f"The jobs join the group {group.name}.")
            await Batch(client, ledger, args.output, group).run(rows, args.parallel)
            if not args.group:  # A group that the user named may get more jobs later.
                close_group(blocking, group.name)


def _read(path: Path) -> bytes:
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as fault:
        raise Mistake(f"{path}: {fault.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise Mistake(f"{path.name} is over {_MAX_FILE_BYTES:,} bytes. Split it.")
    return data


def _given(options: Options) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}
