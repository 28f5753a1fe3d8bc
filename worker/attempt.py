"""One claim on one job: fetch, prepare, make, upload, report."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import TypeVar

from pydantic import ValidationError

from inkmill.infra.errors import Unavailable
from inkmill.infra.outages import persist
from inkmill.infra.queue.job import Failure, Job, Output, Priority, Run, TimedRun
from inkmill.infra.queue.leases import Leases, Progress, Standing
from inkmill.infra.settings import Settings
from inkmill.infra.store import NameTaken, Store, StoreAway
from inkmill.infra.store.destinations import Destinations, OutputMissing
from inkmill.infra.store.layout import output_key
from inkmill.infra.store.owners import note_owner
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import DeviceFault, GenerationError, InputError, UpstreamFault
from inkmill.worker.backend import Backend, Work
from inkmill.worker.guests import Remainder
from inkmill.worker.identity import VERSION
from inkmill.worker.live import showing_text
from inkmill.worker.moderation import Moderator
from inkmill.worker.signing import Signer

log = logging.getLogger(__name__)

# Hundreds of streams may wait for a slow store, and no new listener should wait behind them.
_UPLOAD_THREADS = ThreadPoolExecutor(24, "upload")
Result = TypeVar("Result")


class _Abandoned(Exception):
    """There is no reason to go on with this attempt."""


@dataclass(frozen=True)
class Services:
    """What a worker's attempts share."""

    backend: Backend
    leases: Leases
    store: Store
    destinations: Destinations
    moderator: Moderator
    settings: Settings
    signer: Signer | None = None


class Attempt:
    """Sees one claimed job through to its end, or gives it back to the queue."""

    def __init__(self, job: Job, services: Services) -> None:
        self.job = job
        self.standing = Standing.HELD
        self.renewed_at = -math.inf  # the latest renewal that said it had begun
        self._backend = services.backend
        self._leases = services.leases
        self._store = services.store
        self._signer = services.signer
        self._destinations = services.destinations
        self._moderator = services.moderator if services.leases.is_moderated(job) else None
        self._store_patience_seconds = services.settings.store_patience_seconds
        self._store_seconds = 0.0
        self._kept = list(job.outputs)
        self._passed_text = ""  # what the model has written, as far as moderation has seen it
        self._work: Work | None = None
        self._missing = sorted(set(range(job.order.outputs)) - {output.index for output in job.outputs})
        self._winding_up = False
        self._previews_wanted = asyncio.Event()
        if job.previewed:
            self.hear(Standing.PREVIEWED)

    @property
    def urgent(self) -> bool:
        return self.job.priority is Priority.HIGH

    @property
    def begun(self) -> bool:
        return self._work is not None and self._work.begun

    @property
    def computed(self) -> bool:
        return self._work is not None and self._work.computed

    @property
    def gpu_seconds(self) -> float:
        return round(self._work.gpu_seconds, 4) if self._work else 0

    @property
    def remainder(self) -> Remainder:
        if self._work:
            return self._work.remainder
        return Remainder(self.job.cost, self.job.order.steps, False, self.urgent, owner=self.job.owner)

    def may_deliver_within(self, seconds: float) -> bool:
        return self._work is not None and self._work.begun and self._work.may_deliver_within(seconds)

    def progress(self, cost_ahead: float) -> Progress:
        job, order = self.job, self.job.order
        steps_done = len(job.outputs) * order.steps + (self._work.steps_done if self._work else 0)
        return Progress(
            id=job.id,
            token=job.token,
            begun=self.begun or not self._missing,
            step=steps_done // order.outputs,
            cost_left=self.remainder.cost_left,
            cost_ahead=cost_ahead,
            gpu_seconds=self.gpu_seconds,
        )

    def hear(self, standing: Standing) -> None:
        if self.standing is not Standing.LOST:
            self.standing = standing
        if self.standing is Standing.PREVIEWED and not self._moderator:
            self._previews_wanted.set()
        else:
            self._previews_wanted.clear()
        if self.standing is Standing.LOST:
            self.wind_up()

    def wind_up(self) -> None:
        """Stop at the next step, keep the outputs that are done, and give the rest back."""
        self._winding_up = True
        if self._work:
            self._work.cancel()

    async def run(self) -> None:
        log.info("Job claimed", extra={"job": self.job.id, "attempt": self.job.attempts})
        try:
            await self._make_outputs()
            if self.job.order.destination and not self._missing:
                await self._place_outputs()
        except _Abandoned:
            await self.release()
        except DeviceFault:
            await self.crash()
        except UpstreamFault as fault:
            await (self._retry(fault) if fault.tried else self.release())
        except Exception as error:
            await self._fail(error)
        else:
            await (self.release() if self._missing else self._succeed())

    async def release(self) -> None:
        await self._end("Job given back", partial(self._leases.release, self.job))

    async def crash(self) -> None:
        await self._end("Job was in a crash", partial(self._leases.crash, self.job, begun=self.begun))

    async def _make_outputs(self) -> None:
        if not self._missing:  # the last attempt ended between its last upload and its report
            return
        job = self.job
        began = time.monotonic()
        files = await asyncio.gather(*map(self._fetch, job.order.files))
        self._store_seconds = time.monotonic() - began
        if self._moderator:
            await self._moderate(partial(self._moderator.check_input, job, files))
        prepare = partial(self._backend.prepare, job, files, tuple(self._missing))
        try:
            work = await self._use_store(prepare)  # it may read adapters
        except ValidationError:
            message = f"{job.model} is now another kind of model than the one that this job was submitted to."
            raise InputError(message, param="model", code="wrong_model") from None
        del files, prepare
        if self._winding_up:
            raise _Abandoned
        self._work = work
        showing: AbstractAsyncContextManager[None] = nullcontext()
        if work.writes:
            showing = showing_text(
                self._leases, job, lambda: self._passed_text if self._moderator else work.text
            )
        async with aclosing(work.artifacts(self._previews_wanted)) as artifacts, showing:
            async for index, artifact in artifacts:
                await self._deliver(index, artifact, work)

    async def _fetch(self, key: str) -> bytes:
        if (data := await self._use_store(partial(self._store.get, key))) is None:
            raise GenerationError(
                "One of the job's input files is gone from the store.", code="input_missing"
            )
        return data

    async def _deliver(self, index: int, artifact: Artifact, work: Work) -> None:
        if self._moderator:
            written = work.text
            await self._moderate(partial(self._moderator.check_output, artifact, written))
            self._passed_text = written
        if self._signer:
            artifact = await asyncio.to_thread(self._signer.sign, artifact, self.job.model)
        key = output_key(self.job.id, self.job.token, index, artifact.extension)
        digest = asyncio.get_running_loop().run_in_executor(None, hashlib.sha256, artifact.data)
        began = time.monotonic()
        await self._use_store(partial(self._upload, key, artifact), _UPLOAD_THREADS)
        self._store_seconds += time.monotonic() - began
        output = Output(
            index=index,
            key=key,
            content_type=artifact.content_type,
            width=artifact.width,
            height=artifact.height,
            seed=artifact.seed,
            bytes=len(artifact.data),
            sha256=(await digest).hexdigest(),
            details=dict(artifact.details),
        )
        run = await self._describe(work)
        kept_steps = (len(self._kept) - len(self.job.outputs) + 1) * self.job.order.steps
        share = min(1, kept_steps / max(work.steps_done, 1))
        if not await persist(partial(self._leases.keep, self.job, output, run, self.gpu_seconds, share)):
            with suppress(Unavailable):  # if this fails, the sweep finds it
                await asyncio.to_thread(self._store.delete, [key])
            raise _Abandoned
        self._missing.remove(index)
        self._kept.append(output)

    def _upload(self, key: str, artifact: Artifact) -> None:
        if not self._kept and not self.job.order.files:  # With inputs, the API has done so.
            note_owner(self._store, self.job.owner, self.job.id)
        self._store.put(key, artifact.data, artifact.content_type)

    async def _place_outputs(self) -> None:
        """Copy the outputs to the destination. It comes last, so that a failed job changes nothing there."""
        try:
            place = partial(self._destinations.place, self.job, self._kept)
            placed = await persist(place, self._store_patience_seconds)
        except NameTaken:
            message = "destination uses one name for both a file and a folder, which this store cannot hold."
            raise InputError(message, param="destination", code="destination_taken") from None
        except OutputMissing:
            raise GenerationError("The store has lost an output.", code="store_unavailable") from None
        except Unavailable:  # Some may be in place, so the job must not fail. Its next attempt only places.
            raise _Abandoned from None
        if not placed:
            raise _Abandoned

    async def _moderate(self, check: Callable[[], Awaitable[None]]) -> None:
        """Wait for as long as the service is away. Another worker would have to wait too."""

        async def once() -> None:
            if self.standing is Standing.LOST:
                raise _Abandoned
            await check()

        await persist(once)

    async def _use_store(self, call: Callable[[], Result], threads: Executor | None = None) -> Result:
        async def once() -> Result:
            if self.standing is Standing.LOST:
                raise _Abandoned
            return await asyncio.get_running_loop().run_in_executor(threads, call)

        return await persist(once, self._store_patience_seconds)

    async def _describe(self, work: Work) -> Run:
        earlier = self.job.run
        provenance = self._backend.provenance
        # A single file's digest may still be being worked out, and reading it waits for that.
        made_by = await asyncio.to_thread(asdict, provenance) if len(provenance.files) else asdict(provenance)
        return TimedRun(
            version=VERSION,
            worker=self._leases.worker,
            **made_by,
            timings={**work.timings, "store_seconds": self._store_seconds},
            loras=dict(work.lora_digests),
            gpu_seconds=round(work.gpu_seconds + (earlier.gpu_seconds if earlier else 0), 4),
            largest_batch=max(work.largest_batch, earlier.largest_batch if earlier else 0),
        )

    async def _succeed(self) -> None:
        run = await self._describe(self._work) if self._work else self.job.run
        cost = self._work.cost if self._work else 0
        await self._end("Job succeeded", partial(self._leases.succeed, self.job, run, cost=cost))

    async def _retry(self, fault: UpstreamFault) -> None:
        failure = Failure(message=str(fault), code=fault.code)
        crash = partial(self._leases.crash, self.job, begun=True, failure=failure)
        await self._end(f"Attempt failed: {fault.code}", crash)

    async def _fail(self, error: Exception) -> None:
        match error:
            case InputError():
                failure = Failure(
                    message=str(error), type="invalid_request_error", param=error.param, code=error.code
                )
            case GenerationError():
                failure = Failure(message=str(error), code=error.code)
            case StoreAway():
                seconds = self._store_patience_seconds
                failure = Failure(message=f"The image store was away for {seconds:g} s.", code=error.code)
            case _:
                log.error("A fault in the worker", exc_info=error, extra={"job": self.job.id})
                failure = Failure(message="The worker met an unexpected error.", code="internal_error")
        await self._end(f"Job failed: {failure.code}", partial(self._leases.fail, self.job, failure))

    async def _end(self, event: str, report: Callable[..., Awaitable[bool]]) -> None:
        stood = await persist(partial(report, gpu_seconds=self.gpu_seconds))
        log.info(
            event if stood else "Job dropped: it had ended, or gone to another worker",
            extra={"job": self.job.id, "gpu_seconds": round(self.gpu_seconds, 3)},
        )
