"""`inkmill keys create|list|revoke`."""

import argparse
import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from inkmill.cli.flags import Subparsers, add_settings, flag, read_settings
from inkmill.cli.remote import print_json, print_table
from inkmill.infra.api_keys import USUAL_QUOTA, ApiKey, Keyring, Quota
from inkmill.infra.database import Database
from inkmill.infra.embedded_redis import EmbeddedRedis
from inkmill.infra.errors import Misconfigured
from inkmill.infra.job import Priority
from inkmill.infra.settings import Settings
from inkmill.infra.settings.service import RedisSection

_LIMITS = {
    "max_waiting": "Jobs that it may have queued",
    "max_running": "Jobs that workers may hold for it at once",
    "per_minute": "Jobs a minute",
    "monthly_gpu_seconds": "GPU-seconds in a calendar month",
}


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("keys", help="create, list and revoke API keys")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    create = actions.add_parser("create", help="make a key, and print it alone on standard output")
    create.add_argument("label", type=_label, help="Whom or what it is for.")
    for name, meaning in _LIMITS.items():
        text = f"{meaning}; 0 is no limit. Default: {getattr(USUAL_QUOTA, name) or 0}."
        create.add_argument(flag(name), type=_count, metavar="N", help=text)
    create.add_argument("--max-priority", choices=[p.value for p in Priority], help="Default: normal.")
    create.add_argument(
        "--operator",
        action="store_true",
        help="It may reach anyone's jobs, and has no limits but those given.",
    )
    create.set_defaults(action=_create)

    listing = actions.add_parser("list", help="show every key, without its secret")
    listing.add_argument("--json", action="store_true", help="Print JSON.")
    listing.set_defaults(action=_list)

    revoke = actions.add_parser("revoke", help="refuse a key from its next request on")
    revoke.add_argument("key", help="Its id, its label, or the key itself.")
    revoke.set_defaults(action=_revoke)

    for each in (parser, create, listing, revoke):
        add_settings(each, {RedisSection})
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    async def act(database: Database) -> None:
        try:
            await database.open(patience_seconds=2)
            await args.action(Keyring(database), args)
        finally:
            await database.close()

    settings = read_settings(args)
    with _redis_url(settings) as url:
        asyncio.run(act(Database(url, settings.redis_replicas)))
    return 0


@contextmanager
def _redis_url(settings: Settings) -> Iterator[str]:
    """Keys can be made before the first `inkmill up`: its Redis then runs for the length of this command."""
    if settings.redis_url:
        yield settings.redis_url.get_secret_value()
        return
    embedded = EmbeddedRedis(settings.data)
    server = embedded.start() if embedded.reserve() else None
    try:
        yield embedded.url
    finally:
        if server:
            server.stop(10)


async def _create(keyring: Keyring, args: argparse.Namespace) -> None:
    given = {name: value or None for name in Quota.model_fields if (value := getattr(args, name)) is not None}
    quota = Quota(**dict(Quota() if args.operator else USUAL_QUOTA) | given)
    print(await keyring.create(args.label, quota, operator=args.operator))


async def _list(keyring: Keyring, args: argparse.Namespace) -> None:
    rows = [_row(key) for key in await keyring.all()]
    if args.json:
        print_json(rows)
    elif not rows:
        print("There are no keys. Make one with `inkmill keys create LABEL`.", file=sys.stderr)
    else:
        print_table([name.upper() for name in rows[0]], [list(row.values()) for row in rows])


async def _revoke(keyring: Keyring, args: argparse.Namespace) -> None:
    named = args.key.strip()
    exact = await keyring.identify(named) or await keyring.get(named)
    found = (
        [exact] if exact else [key for key in await keyring.all() if key.label == named and not key.revoked]
    )
    if not found:
        raise Misconfigured("No active key has that id, label or secret. `inkmill keys list` shows them.")
    if len(found) > 1:
        raise Misconfigured(
            f"Several keys have that label. Give an id: {', '.join(key.id for key in found)}."
        )
    await keyring.revoke(found[0])
    print(f"Revoked {found[0].id} ({found[0].label}).", file=sys.stderr)


def _row(key: ApiKey) -> dict[str, object]:
    return {
        "id": key.id,
        "label": key.label,
        "status": "revoked" if key.revoked else "active",
        "role": "operator" if key.operator else "user",
        **key.quota.model_dump(mode="json"),
        "created_at": f"{datetime.fromtimestamp(key.created, UTC):%Y-%m-%dT%H:%M:%SZ}",
    }


def _label(text: str) -> str:
    if not (0 < len(text.strip()) <= 100 and text.isprintable()):
        raise argparse.ArgumentTypeError("should be 1 to 100 printable characters")
    return text.strip()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("should be a whole number, or 0 for no limit")
    return int(text)
