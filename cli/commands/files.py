"""`inkmill files upload|delete`."""

import argparse
from pathlib import Path

from inkmill.cli.flags import Subparsers
from inkmill.cli.remote import add_action, print_deleted, print_json
from inkmill.client import Client


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("files", help="upload files once, to use them in many jobs")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    upload = add_action(actions, "upload", "print a file:ID for each, to use in jobs", _upload)
    upload.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    add_action(actions, "delete", "erase uploads", _delete).add_argument("ids", nargs="+", metavar="ID")


def _upload(client: Client, args: argparse.Namespace) -> int:
    uploads = []
    for path in args.paths:
        uploads.append(client.upload(path))
        if not args.json:
            print(uploads[-1].link)
    if args.json:
        print_json([upload.raw for upload in uploads])
    return 0


def _delete(client: Client, args: argparse.Namespace) -> int:
    for file_id in args.ids:
        client.delete_file(file_id)
    print_deleted(args.ids, args.json)
    return 0
