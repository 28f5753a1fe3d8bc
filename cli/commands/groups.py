"""`inkmill groups show|wait|close|cancel|delete`."""

import argparse

from inkmill.cli.flags import Subparsers
from inkmill.cli.remote import PATIENT_RETRY_SECONDS, add_action, describe_group, print_deleted, print_json
from inkmill.client import Client, Group


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("groups", help="show, wait for, close, cancel and delete a group of jobs")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    show = add_action(actions, "show", "count its jobs by status", _show)
    wait = add_action(
        actions, "wait", "wait for its jobs, and exit with 1 unless all succeed", _wait, PATIENT_RETRY_SECONDS
    )
    close = add_action(actions, "close", "let no more jobs join it", _close)
    cancel = add_action(actions, "cancel", "cancel all its jobs that have not ended", _cancel)
    delete = add_action(actions, "delete", "erase it and its jobs", _delete)
    delete.add_argument(
        "--destinations",
        action="store_true",
        help="Also remove the destinations that still hold their files.",
    )
    for each in (show, wait, close, cancel, delete):
        each.add_argument("name")
    close.add_argument("--webhook", metavar="URL", help="Gets one signed POST when all its jobs have ended.")


def _show(client: Client, args: argparse.Namespace) -> int:
    return _print(args, client.group(args.name))


def _wait(client: Client, args: argparse.Namespace) -> int:
    group = client.wait_for_group(args.name)
    _print(args, group)
    return 1 if group.counts["failed"] or group.counts["canceled"] else 0


def _close(client: Client, args: argparse.Namespace) -> int:
    return _print(args, client.close_group(args.name, webhook=args.webhook))


def _cancel(client: Client, args: argparse.Namespace) -> int:
    return _print(args, client.cancel_group(args.name))


def _delete(client: Client, args: argparse.Namespace) -> int:
    client.delete_group(args.name, destinations=args.destinations)
    print_deleted([args.name], args.json)
    return 0


def _print(args: argparse.Namespace, group: Group) -> int:
    if args.json:
        print_json(group.raw)
    else:
        print(describe_group(group))
    return 0
