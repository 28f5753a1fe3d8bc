"""`inkmill me`: the key in use, and its limits."""

import argparse

from inkmill.cli.flags import Subparsers
from inkmill.cli.remote import add_action, print_json, print_table
from inkmill.client import Client


def register(subparsers: Subparsers) -> None:
    add_action(subparsers, "me", "show the key in use, and its limits", _run)


def _run(client: Client, args: argparse.Namespace) -> int:
    key = client.me()
    if args.json:
        print_json(key.raw)
    else:
        print_table(("field", "value"), list(key.raw.items()))
    return 0
