"""`inkmill loras list|add|delete`."""

import argparse
from pathlib import Path

from inkmill.cli.flags import Subparsers
from inkmill.cli.remote import add_action, print_deleted, print_json, print_table
from inkmill.client import Client


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("loras", help="keep adapters of this key's own")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    add_action(actions, "list", "this key's own adapters", _list)
    add = add_action(actions, "add", "keep or replace an adapter, which --lora then takes by name", _add)
    add.add_argument("name")
    add.add_argument("path", type=Path, metavar="FILE", help="A LoRA, LoKr or LoHa, as safetensors.")
    add_action(actions, "delete", "erase adapters", _delete).add_argument("names", nargs="+", metavar="NAME")


def _list(client: Client, args: argparse.Namespace) -> int:
    loras = client.loras()
    if args.json:
        print_json([lora.raw for lora in loras])
    else:
        print_table(("name", "bytes"), [(lora.name, f"{lora.bytes:,}") for lora in loras])
    return 0


def _add(client: Client, args: argparse.Namespace) -> int:
    lora = client.upload_lora(args.name, args.path)
    if args.json:
        print_json(lora.raw)
    else:
        print(lora.name)
    return 0


def _delete(client: Client, args: argparse.Namespace) -> int:
    for name in args.names:
        client.delete_lora(name)
    print_deleted(args.names, args.json)
    return 0
