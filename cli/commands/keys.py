"""`inkmill keys create|list|revoke`."""

import argparse
import asyncio
import os
import sys
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from inkmill.cli.flags import Subparsers, add_settings, flag, read_settings
from inkmill.cli.remote import Mistake, connect, print_json, print_table, reporting
from inkmill.cli.up.embedded_redis import redis_url
from inkmill.client import APIError, Client
from inkmill.client.records import Json
from inkmill.infra.accounts.api_keys import USUAL_QUOTA, Keyring
from inkmill.infra.queue.job import Priority
from inkmill.infra.queue.quota import Quota
from inkmill.infra.redis.database import Database
from inkmill.infra.settings.service import RedisSection

_LIMITS = {
    "max_waiting": "Jobs that it may have queued",
    "max_running": "Jobs that workers may hold for it at once",
    "per_minute": "Jobs a minute",
    "monthly_gpu_seconds": "GPU-seconds in a calendar month",
    "max_stored_bytes": "What its files may hold together",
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
        each.add_argument(
            "--url",
            default=argparse.SUPPRESS,
            help="The service, whose operator's key is --api-key. Default: INKMILL_URL. "
            "With neither, the command talks to Redis.",
        )
        add_settings(each, {RedisSection})
    parser.set_defaults(run=reporting(run))


class _ServedKeys:
    """The keys of a running service."""

    def __init__(self, client: Client, url: str | None) -> None:
        self._client = client
        self._url = url

    def create(self, label: str, limits: dict[str, Any], operator: bool) -> str:
        return str(self._client.create_key(label, operator=operator, **limits).key)

    def rows(self) -> list[Json]:
        keys = self._client.keys()
        return [_row(key.raw, bool(key.revoked_at), key.created_at) for key in keys]

    def identify(self, secret: str) -> str | None:
        with Client(self._url, secret, retry_seconds=0) as holder:
            try:
                return holder.me().id
            except APIError as refusal:
                if refusal.status != HTTPStatus.UNAUTHORIZED:
                    raise
                return None

    def revoke(self, key_id: str) -> None:
        self._client.revoke_key(key_id)


class _StoredKeys:
    """The keys in Redis, which need no running service."""

    def __init__(self, keyring: Keyring, runner: asyncio.Runner) -> None:
        self._keyring = keyring
        self._run = runner.run

    def create(self, label: str, limits: dict[str, Any], operator: bool) -> str:
        usual = Quota() if operator else USUAL_QUOTA
        return self._run(self._keyring.create(label, Quota(**dict(usual) | limits), operator=operator))

    def rows(self) -> list[Json]:
        rows = []
        for key in self._run(self._keyring.all()):
            facts = dict(key) | key.quota.model_dump(mode="json")
            rows.append(_row(facts, bool(key.revoked), datetime.fromtimestamp(key.created, UTC)))
        return rows

    def identify(self, secret: str) -> str | None:
        key = self._run(self._keyring.identify(secret))
        return key.id if key else None

    def revoke(self, key_id: str) -> None:
        if key := self._run(self._keyring.get(key_id)):
            self._run(self._keyring.revoke(key))


_Keys = _ServedKeys | _StoredKeys


def run(args: argparse.Namespace) -> int:
    if _names_a_service(args):
        with connect(args) as client:
            args.action(_ServedKeys(client, getattr(args, "url", None)), args)
        return 0
    settings = read_settings(args)
    with redis_url(settings) as url, asyncio.Runner() as runner:
        database = Database(url, settings.redis_replicas, accept_loss=settings.accept_redis_loss)
        try:
            runner.run(database.open(patience_seconds=2))
            args.action(_StoredKeys(Keyring(database), runner), args)
        finally:
            runner.run(database.close())
    return 0


def _names_a_service(args: argparse.Namespace) -> bool:
    """A flag wins over a variable, so --redis-url and --data reach Redis although INKMILL_URL is set."""
    names_redis = "redis_url" in args or "data" in args
    if "url" in args and names_redis:
        raise Mistake("--url cannot go with --redis-url or --data, since each says whose keys are meant.")
    return "url" in args or (bool(os.environ.get("INKMILL_URL")) and not names_redis)


def _create(keys: _Keys, args: argparse.Namespace) -> None:
    given = {name: value or None for name in Quota.model_fields if (value := getattr(args, name)) is not None}
    print(keys.create(args.label, given, args.operator))


def _list(keys: _Keys, args: argparse.Namespace) -> None:
    rows = keys.rows()
    if args.json:
        print_json(rows)
    elif not rows:
        print("There are no keys. Make one with `inkmill keys create LABEL`.", file=sys.stderr)
    else:
        print_table([name.upper() for name in rows[0]], [list(row.values()) for row in rows])


def _revoke(keys: _Keys, args: argparse.Namespace) -> None:
    named, rows = args.key.strip(), keys.rows()
    if named.startswith("ink_"):
        named = keys.identify(named) or named
    found = [row for row in rows if row["id"] == named]
    found = found or [row for row in rows if row["label"] == named and row["status"] == "active"]
    if not found:
        raise Mistake("No active key has that id, label or secret. `inkmill keys list` shows them.")
    if len(found) > 1:
        raise Mistake(f"Several keys have that label. Give an id: {', '.join(row['id'] for row in found)}.")
    [row] = found
    keys.revoke(row["id"])
    print(f"Revoked {row['id']} ({row['label']}).", file=sys.stderr)


def _row(key: Json, revoked: bool, created: datetime | None) -> Json:
    return {
        "id": key["id"],
        "label": key["label"],
        "status": "revoked" if revoked else "active",
        "role": "operator" if key["operator"] else "user",
        **{name: key[name] for name in Quota.model_fields},
        "created_at": f"{created:%Y-%m-%dT%H:%M:%SZ}",
    }


def _label(text: str) -> str:
    if not (0 < len(text.strip()) <= 100 and text.isprintable()):
        raise argparse.ArgumentTypeError("should be 1 to 100 printable characters")
    return text.strip()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("should be a whole number, or 0 for no limit")
    return int(text)
