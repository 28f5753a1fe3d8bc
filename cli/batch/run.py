"""Checks a batch's rows with the service, then submits them, waits, and saves what comes back."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from inkmill.cli.batch.group import BatchCanceled, BatchGroup, is_canceled
from inkmill.cli.batch.ledger import Entry, Ledger
from inkmill.cli.batch.rows import Row, refuse
from inkmill.cli.batch.table import Place
from inkmill.cli.remote import say, wait_explainer
from inkmill.client import APIError, AsyncClient, Job, Output
from inkmill.client.files import extension, write_whole
from inkmill.client.flows import Options

_CHECKS_AT_ONCE = 8
_ROW_FAULTS = (400, 403, 413)
_SENT_BEFORE = "idempotency_conflict"


async def check_rows(client: AsyncClient, rows: Sequence[Row]) -> None:
    """Have the service check every row, and print its warnings. Raises Mistake if it refuses any."""
    faults: list[tuple[Place, str]] = []
    warnings: dict[str, list[Place]] = {}

    async def check(row: Row) -> None:
        try:
            for warning in (await client.check(row.input, **row.options)).warnings:
                warnings.setdefault(warning, []).append(row.place)
        except APIError as refusal:
            if refusal.status not in _ROW_FAULTS:
                raise
            faults.append((row.place, refusal.message))
        bar.update()

    with tqdm(desc="Checking", total=len(rows), unit="row", leave=False, disable=None) as bar:
        await _each(rows, check, _CHECKS_AT_ONCE)
    if faults:
        refuse(faults)
    for warning, places in warnings.items():
        others = f" and {len(places) - 1:,} more" if len(places) > 1 else ""
        say(f"Warning, {min(places)}{others}: {warning}")


class Batch:
    """Runs rows as jobs of one group, and records each step in the ledger."""

    def __init__(self, client: AsyncClient, ledger: Ledger, folder: Path, group: BatchGroup) -> None:
        self._group = group
        self._client = client
        self._ledger = ledger
        self._folder = folder
        self._explain_wait = wait_explainer()
        self._names: set[str] = set()
        self._stems: set[str] = set()
        # Rows queue in the file's order, and only one at a time tries again while a quota is used up.
        self._submitting = asyncio.Lock()

    async def run(self, rows: Sequence[Row], parallel: int) -> None:
        async def finish(row: Row) -> None:
            try:
                await self._save(row, await self._outcome(row))
            except APIError as refusal:
                # A result that is gone fails its row. One that is only out of reach must not be bought again.
                entry = self._ledger.entry(row)
                if refusal.status not in ((404,) if entry.job_id else _ROW_FAULTS):
                    raise
                self._ledger.record(row, replace(entry, status="failed", error=str(refusal)))
            if error := self._ledger.entry(row).error:
                say(row.place.describe(error))
            bar.update()

        self._names = {name.lower() for row in rows for name in self._ledger.entry(row).files}
        self._stems = {row.stem.lower() for row in rows}
        here = self._folder.resolve()
        self._names |= {path.name.lower() for row in rows for path in row.paths if path.parent == here}
        left = [row for row in rows if not self._ledger.is_saved(row)]
        if saved := len(rows) - len(left):
            say(f"Resuming: {saved:,} of {len(rows):,} rows are saved already.")
        with tqdm(total=len(rows), initial=saved, unit="row", smoothing=0.05, disable=None) as bar:
            await _each(left, finish, parallel)

    async def _outcome(self, row: Row) -> Job:
        """The row's job from an earlier run, if it has or may yet have a result; otherwise a new one."""
        entry = self._ledger.entry(row)
        if entry.job_id and entry.status in ("submitted", "succeeded"):
            try:
                job = await self._client.get(entry.job_id)
                if job.status not in ("failed", "canceled") and all(output.url for output in job.output):
                    return await self._client.wait(job, on_poll=self._explain_wait)
            except APIError as refusal:
                if refusal.status != 404:
                    raise
        if entry.job_id:
            self._ledger.record(row, Entry(attempt=entry.attempt + 1, files=entry.files))
        async with self._submitting:
            job = await self._submit(row)
        entry = self._ledger.entry(row)
        self._ledger.record(
            row, replace(entry, status="submitted", job_id=job.id, error=None, model=job.model)
        )
        if is_canceled(self._folder):  # `--cancel` may have read the ledger before this job was in it.
            await self._client.cancel(job)
        return await self._client.wait(job, on_poll=self._explain_wait)

    async def _submit(self, row: Row) -> Job:
        while True:
            if is_canceled(self._folder):
                raise BatchCanceled
            try:
                return await self._submit_or_find(row)
            except APIError as refusal:
                if refusal.code == _SENT_BEFORE:  # That job had other options, so the row needs a new one.
                    self._ledger.record(row, Entry(attempt=self._ledger.entry(row).attempt + 1))
                elif refusal.status == 429 and not refusal.final:
                    say(f"Waiting: {refusal}")
                    await asyncio.sleep(min(refusal.retry_seconds or 5, 600))
                else:
                    raise

    async def _submit_or_find(self, row: Row) -> Job:
        """An earlier run may have sent the row, in its own group or in none, and died before recording it."""
        try:
            return await self._submit_with_notes(row, self._group.name)
        except APIError as refusal:
            if refusal.code != _SENT_BEFORE:
                raise
        if self._group.earlier_name:
            return await self._submit_with_notes(row, self._group.earlier_name)
        key = self._ledger.idempotency_key(row)
        return await self._client.submit(row.input, idempotency_key=key, **row.options)

    async def _submit_with_notes(self, row: Row, group: str) -> Job:
        """The row's own columns join its metadata, unless the service finds them too large."""
        key = self._ledger.idempotency_key(row)
        options = row.options | Options(group=group)
        if row.notes:
            noted = options | Options(metadata={**row.notes, **(options.get("metadata") or {})})
            try:
                return await self._client.submit(row.input, idempotency_key=key, **noted)
            except APIError as refusal:
                if refusal.status not in _ROW_FAULTS:  # The rest of the row has passed its check.
                    raise
                say(row.place.describe(f"its own columns go only to the manifest. {refusal}"))
        return await self._client.submit(row.input, idempotency_key=key, **options)

    async def _save(self, row: Row, job: Job) -> None:
        entry = self._ledger.entry(row)
        files = {}
        earlier = list(entry.files)
        for output in job.output:
            name = earlier[output.index] if earlier else self._free_name(row, output)
            await asyncio.to_thread(write_whole, self._folder / name, await self._client.download(output))
            files[name] = output.sha256
        error = None
        if job.error:
            error = job.error.message
        elif job.status == "canceled":
            error = "The job was canceled."
        seed = job.input.get("seed")
        written = {name: job.raw[name] for name in ("text", "revised_prompt") if job.raw.get(name)}
        self._ledger.record(
            row,
            Entry(job.status, entry.attempt, job.id, files, seed, job.warnings, error, written, job.model),
        )

    def _free_name(self, row: Row, output: Output) -> str:
        """A name may be taken: by a reference, by a saved row of a reordered sheet, or by a row to come."""
        wanted = row.stem if output.index == 0 else f"{row.stem}-{output.index + 1}"
        stem = wanted
        for count in itertools.count(2):
            name = stem + extension(output)
            is_anothers = stem != row.stem and stem.lower() in self._stems
            if not is_anothers and name.lower() not in self._names:
                break
            stem = f"{wanted}_{count}"
        self._names.add(name.lower())
        return name


async def _each(rows: Sequence[Row], handle: Callable[[Row], Awaitable[None]], at_once: int) -> None:
    waiting = iter(rows)

    async def work() -> None:
        for row in waiting:
            await handle(row)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(at_once, len(rows))):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
