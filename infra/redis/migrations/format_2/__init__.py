"""From format 1, as either 795f4e7 or 41d3c19 wrote it.

To add a step, write a function that is safe to repeat, and put it at the end of `STEPS`. By then every key
has its new name, and a script in this folder can call all that the queue's own scripts can.
"""

import asyncio
import hashlib
import json
from collections import Counter
from pathlib import PurePosixPath

import tenacity

from inkmill.infra.errors import Misconfigured
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.redis.migrations.format_2.orders import rewrite_job
from inkmill.infra.redis.migrations.format_2.private_files import hide_files
from inkmill.infra.redis.migrations.step import Context, Step

_HERE = "migrations/format_2/"
_MARKER = "installation.json"
_QUIET_SECONDS = 3  # Every process of format 1 writes to Redis at least once a second.
_BATCH = 500
_MAX_STORED_BYTES = 20 * 10**9


async def shut_out_format_1(context: Context) -> None:
    """Refuse while a process is at work, and leave any that was only paused unable to change anything."""
    installation_id = await _mark_store(context)
    until_quiet = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_result(lambda was_quiet: not was_quiet),
        wait=tenacity.wait_fixed(0.2),
        stop=tenacity.stop_after_delay(_QUIET_SECONDS + 1),
    )
    arguments = {"id": installation_id, "quiet_seconds": _QUIET_SECONDS, "next_stage": context.next_stage}
    try:
        await until_quiet(context.script, _HERE + "shut_out", **arguments)
    except tenacity.RetryError:
        raise Misconfigured(
            "An API or a worker of an earlier release is still using this Redis. "
            "Stop them all, and run `inkmill migrate` again."
        ) from None


async def move_jobs(context: Context) -> None:
    cursor = "0"
    while True:
        next_cursor, found = await context.script(_HERE + "find_jobs", cursor=cursor, limit=_BATCH)
        jobs = await asyncio.to_thread(list, (rewrite_job(context, *job) for job in found))
        if not await context.script(_HERE + "move_jobs", jobs=jobs):
            continue  # One changed after it was read.
        if next_cursor == "0":
            return
        cursor = next_cursor


async def rename_keys(context: Context) -> None:
    await _scan(context, "rename_keys")


async def index_jobs(context: Context) -> None:
    while await context.script(_HERE + "index_jobs", limit=_BATCH):
        pass


async def record_destinations(context: Context) -> None:
    await _scan(context, "record_destinations")


async def hide_private_files(context: Context) -> None:
    """Rename inputs and uploads. A new name follows from the old one and a secret, so a repeat finds it."""
    secret = await context.database.shared("link_secret") or ""
    cursor = "0"
    while True:
        cursor, found = await context.script(_HERE + "find_files", cursor=cursor, limit=_BATCH)
        hiding = (asyncio.to_thread(hide_files, context.store, secret, *record) for record in found)
        await context.script(_HERE + "save_records", records=await asyncio.gather(*hiding))
        if cursor == "0":
            return


async def count_stored_bytes(context: Context) -> None:
    await _scan(context, "count_records")
    sizes: Counter[str] = Counter()
    for file in await asyncio.to_thread(list, context.store.scan("inputs/")):
        sizes[file.key.split("/")[1]] += file.size
    entries = list(sizes.items())
    for start in range(0, len(entries), _BATCH):
        await context.script(_HERE + "count_inputs", sizes=dict(entries[start : start + _BATCH]))


async def limit_keys(context: Context) -> None:
    """Saving a key also puts it in the indexes."""
    for stored in await context.database.command("HVALS", Key.API_KEYS()):
        key = json.loads(stored)
        if not key.get("operator"):
            key["quota"].setdefault("max_stored_bytes", _MAX_STORED_BYTES)
        await context.script("save_key", id=key["id"], record=json.dumps(key), earlier=stored)


async def index_for_operators(context: Context) -> None:
    await _scan(context, "index_for_operators")


async def note_holders(context: Context) -> None:
    def note(destination: str, holder: str) -> None:
        digest = hashlib.sha256(destination.encode()).hexdigest()[:32]
        context.store.put(
            f"holders/{destination.split('/')[1]}/{digest}", holder.encode(), "application/json"
        )

    cursor = "0"
    while True:
        cursor, found = await context.script(_HERE + "find_holders", cursor=cursor, limit=_BATCH)
        await asyncio.gather(*(asyncio.to_thread(note, *entry) for entry in found))
        if cursor == "0":
            return


STEPS: list[Step] = [
    shut_out_format_1,
    move_jobs,
    rename_keys,
    index_jobs,
    record_destinations,
    hide_private_files,
    count_stored_bytes,
    limit_keys,
    index_for_operators,
    note_holders,
]


async def _scan(context: Context, script: str) -> None:
    """Run a script that takes SCAN's cursor and returns the next, until it has seen every key."""
    cursor = "0"
    while (cursor := await context.script(_HERE + script, cursor=cursor, limit=_BATCH)) != "0":
        pass


async def _mark_store(context: Context) -> str | None:
    """Check that the store is this Redis's, and return their id. The first release had only a probe file."""
    store = context.store
    known_id, probe = await context.database.command(
        "HMGET", "inkmill:installation", "id", "probe", binary=True
    )
    if not probe:  # No API has paired them, or another run has just done this step.
        return None
    probe = probe.decode()
    installation_id = known_id.decode() if known_id else PurePosixPath(probe).stem
    marker = await asyncio.to_thread(store.get, _MARKER)
    if marker and installation_id.encode() in marker:
        return installation_id
    if not marker and await asyncio.to_thread(store.exists, probe):
        marker = json.dumps({"id": installation_id}).encode()
        await asyncio.to_thread(store.put, _MARKER, marker, "application/json")
    elif not context.adopt_store:
        raise Misconfigured(
            "The store at --store is not the one that this Redis has been using. Give `inkmill migrate` the "
            "settings of the API. If the store was lost and has no backup, add --adopt-store."
        )
    return installation_id
