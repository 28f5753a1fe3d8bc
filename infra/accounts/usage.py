"""What each key has used, by UTC day and model. `lua/_usage.lua` does the counting."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from datetime import date

from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.queue.job import Record
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key


class DailyUsage(Record):
    date: date
    owner: str
    label: str | None  # its key's, as it is now; null if the owner has no key
    model: str
    jobs: int  # those that ended on this day, with any status
    outputs: int  # the outputs of the jobs that succeeded
    megapixels: float
    audio_seconds: float
    characters: int  # of the text that was spoken
    gpu_seconds: float  # spent on this day, on any job


async def read_usage(database: Database, owner: str | None, first: date, last: date) -> list[DailyUsage]:
    """One owner's usage from the first day to the last, or with None everyone's."""
    rows = []
    for month in _months(first, last):
        owners = [owner] if owner else await database.command("SMEMBERS", Key.USAGE_OWNERS(month))
        for found in await asyncio.gather(*(_read_month(database, each, month) for each in owners)):
            rows += [row for row in found if first <= row.date <= last]
    return sorted(rows, key=lambda row: (row.date, row.owner, row.model))


async def _read_month(database: Database, owner: str, month: str) -> list[DailyUsage]:
    stored = await database.command("HGETALL", Key.USAGE(owner, month))
    stored.pop("gpu_seconds", None)  # The month's total, which admission reads.
    days: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for field, amount in stored.items():
        day, measure, model = field.split(" ", 2)
        days[day, model][measure] = float(amount)
    key = await Keyring(database).get(owner) if days else None
    return [
        DailyUsage(
            date=date.fromisoformat(day),
            owner=owner,
            label=key.label if key else None,
            model=model,
            jobs=round(amounts["jobs"]),
            outputs=round(amounts["outputs"]),
            megapixels=amounts["pixels"] / 1e6,
            audio_seconds=round(amounts["audio_seconds"], 3),
            characters=round(amounts["characters"]),
            gpu_seconds=round(amounts["gpu_seconds"], 4),
        )
        for (day, model), amounts in days.items()
    ]


def _months(first: date, last: date) -> Iterator[str]:
    for number in range(first.year * 12 + first.month - 1, last.year * 12 + last.month):
        year, month = divmod(number, 12)
        yield f"{year:04}-{month + 1:02}"
