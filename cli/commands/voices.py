"""`inkmill voices list|add|delete`."""

import argparse
from pathlib import Path

from inkmill.cli.flags import Subparsers
from inkmill.cli.remote import add_action, print_deleted, print_json, print_table, say
from inkmill.client import Client


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("voices", help="list voices, and keep recordings to clone by name")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    add_action(actions, "list", "the presets and this key's own voices", _list)
    add = add_action(actions, "add", "keep a recording under a name, which --voice then takes", _add)
    add.add_argument("name")
    add.add_argument("path", type=Path, metavar="FILE", help="From 1 to 30 seconds of the voice.")
    add.add_argument("--ref-text", metavar="TEXT", help="Its words, which make a closer clone.")
    add_action(actions, "delete", "erase voices", _delete).add_argument("names", nargs="+", metavar="NAME")


def _list(client: Client, args: argparse.Namespace) -> int:
    voices = client.voices()
    if args.json:
        print_json([voice.raw for voice in voices])
    else:
        print_table(("name", "type", "id"), [(voice.name, voice.type, voice.id) for voice in voices])
    return 0


def _add(client: Client, args: argparse.Namespace) -> int:
    voice = client.create_voice(args.name, args.path, ref_text=args.ref_text)
    for warning in voice.raw["warnings"]:
        say(f"Warning: {warning}")
    if args.json:
        print_json(voice.raw)
    else:
        print(voice.id)
    return 0


def _delete(client: Client, args: argparse.Namespace) -> int:
    for name in args.names:
        client.delete_voice(name)
    print_deleted(args.names, args.json)
    return 0
