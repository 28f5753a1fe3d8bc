"""Gives the inputs and uploads of format 1 names that cannot be guessed."""

import hmac
import json
import re

from inkmill.infra.redis.migrations.step import Files

_OLD_INPUT = re.compile(r"inputs/\w+/[0-9a-f]{12}-[0-9]+")


def hide_files(store: Files, secret: str, hash_name: str, field: str, stored: str) -> list[str]:
    """Move the files of a job's order or of an upload's record. Returns that record's place and new text."""

    def hide(key: str, stem: str) -> str:
        hidden = stem + hmac.new(secret.encode(), key.encode(), "sha256").hexdigest()[:32]
        if store.exists(key):
            store.move(key, hidden)
        return hidden

    record = json.loads(stored)
    if field == "order":
        for position, key in enumerate(record.get("files", [])):
            if _OLD_INPUT.fullmatch(key):
                record["files"][position] = hide(key, key.rpartition("/")[0] + "/")
    else:
        key = f"uploads/{hash_name.rpartition(':')[2]}/{field}"
        record["key"] = hide(key, f"{key}-")
    return [hash_name, field, json.dumps(record, ensure_ascii=False, separators=(",", ":"))]
