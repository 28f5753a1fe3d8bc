"""`inkmill usage`: what each key has used, by day and model."""

import argparse
import csv
import sys

from inkmill.cli.batch.manifest import inert
from inkmill.cli.flags import Subparsers
from inkmill.cli.remote import add_action, print_json, print_table
from inkmill.client import Client

_AMOUNTS = ("jobs", "outputs", "megapixels", "gpu_seconds", "audio_seconds", "characters")
_COLUMNS = ("date", "owner", "model", *_AMOUNTS, "label")


def register(subparsers: Subparsers) -> None:
    parser = add_action(subparsers, "usage", "show what has been used, by UTC day, key and model", _run)
    parser.add_argument("--from", dest="first", metavar="DATE", help="Default: the first of this month.")
    parser.add_argument("--to", dest="last", metavar="DATE", help="It is included. Default: today.")
    parser.add_argument("--owner", metavar="KEY", help="For operators: one key's id or label. Default: all.")
    parser.add_argument("--csv", action="store_true", help="Print CSV.")


def _run(client: Client, args: argparse.Namespace) -> int:
    days = client.usage(args.first, args.last, owner=args.owner)
    rows = [[day.raw[name] for name in _COLUMNS[:-1]] + [day.label or ""] for day in days]
    if args.json:
        print_json([day.raw for day in days])
    elif args.csv:
        cells = [[inert(cell) for cell in row] for row in rows]
        csv.writer(sys.stdout, lineterminator="\n").writerows([_COLUMNS, *cells])
    else:
        sums = [round(sum(day.raw[name] for day in days), 4) for name in _AMOUNTS]
        print_table(_COLUMNS, [*rows, ["total", "", "", *sums, ""]])
    return 0
