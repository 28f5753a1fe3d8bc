"""Has Redis rewrite its append-only file, which would otherwise go on holding what was erased."""

import asyncio
import logging

from redis.exceptions import NoPermissionError, ResponseError

from inkmill.infra.errors import Unavailable
from inkmill.infra.redis.database import Database

log = logging.getLogger(__name__)

# A rewrite copies all of Redis, and any caller can erase a job, so those are gathered up.
_SECONDS_APART = {"erased_key": 1, "erased_job": 900}


async def scrub(database: Database) -> None:
    """Each erasure leaves a new mark, which is cleared once a rewrite that began after it has succeeded."""
    for name, seconds in _SECONDS_APART.items():
        mark = await database.shared(name)
        if mark and await database.take_chore(name, seconds) and await _rewrite(database):
            await database.script("unshare", name=name, value=mark)


async def _rewrite(database: Database) -> bool:
    """Returns False if it should be tried again."""
    if not (await _when_idle(database)).get("aof_enabled"):
        return True
    try:
        await database.command("BGREWRITEAOF")
    except (ResponseError, Unavailable) as error:
        if "in progress" in str(error):
            return False
        if isinstance(error, Unavailable) and not isinstance(error.__cause__, NoPermissionError):
            raise
        log.warning("Redis forbids BGREWRITEAOF, so its file holds erased data until it rewrites that itself")
        return True
    return (await _when_idle(database)).get("aof_last_bgrewrite_status") == "ok"


async def _when_idle(database: Database) -> dict[str, object]:
    """Redis's persistence, once no rewrite is under way."""
    while True:
        state: dict[str, object] = await database.command("INFO", "persistence")
        if not state.get("aof_rewrite_in_progress") and not state.get("aof_rewrite_scheduled"):
            return state
        await asyncio.sleep(0.1)
