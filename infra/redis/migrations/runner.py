"""Runs the migrations' steps in order. Redis records the step under way, in place of its format's number.

So no other process starts on half-migrated data, and a migration that was killed goes on where it was.
"""

import logging
from contextlib import suppress
from dataclasses import replace

from inkmill.infra.errors import Misconfigured
from inkmill.infra.redis.checks import check_rights, needed_commands, wrong_format
from inkmill.infra.redis.database import FormatChanged, reach
from inkmill.infra.redis.keyspace import FORMAT
from inkmill.infra.redis.migrations import format_2
from inkmill.infra.redis.migrations.step import Context, Step

log = logging.getLogger(__name__)

MIGRATIONS = {2: format_2.STEPS}  # by the format that each makes


async def migrate(context: Context) -> bool:
    """Returns whether there was anything to do. Raises Misconfigured."""
    database = context.database
    steps = stages()
    following = dict(zip(steps, [*list(steps)[1:], str(FORMAT)], strict=True))
    migrated = False
    while (stage := await reach(database.stored_format, 10)) not in (None, str(FORMAT)):
        if stage not in steps:
            raise Misconfigured(wrong_format(str(stage)))
        log.info("Migrating", extra={"step": steps[stage].__name__})
        context = replace(context, stage=stage, next_stage=following[stage])
        with suppress(FormatChanged):
            check_rights(
                await context.script("check_rights", commands=needed_commands(database.replicas.wanted))
            )
            await steps[stage](context)
            await context.script("set_format", value=context.next_stage)
        migrated = True
    return migrated


def stages() -> dict[str, Step]:
    """Each step, by what Redis gives as its format until that step is done."""
    steps: dict[str, Step] = {}
    for number, (first, *rest) in MIGRATIONS.items():
        steps[str(number - 1)] = first
        steps |= {f"{number} (unfinished: {step.__name__})": step for step in rest}
    return steps
