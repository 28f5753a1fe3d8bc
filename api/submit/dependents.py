"""Passes an ended job's outputs on to the jobs that wait for them, and plans those that then have all."""

import asyncio
import logging
from collections.abc import Mapping

from inkmill.api.submit.planning import Planner
from inkmill.infra.errors import BadRequest, Unavailable
from inkmill.infra.queue.job import Failure, Job, Status
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.store import Store
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Attachment, Model

log = logging.getLogger(__name__)


class _ParentUnusable(Exception):
    """The message completes "It waited for job ID, which ..."."""


class _ModelUnknown(Exception):
    """This API does not serve the job's model, so another must plan it."""


class Dependents:
    """Every step may be repeated, by this API or another, so a crash between two loses nothing."""

    def __init__(
        self,
        queue: JobQueue,
        store: Store,
        planner: Planner,
        models: Mapping[str, Model],
    ) -> None:
        self.due = asyncio.Event()
        self._queue = queue
        self._store = store
        self._planner = planner
        self._models = models

    async def pass_on_due(self) -> None:
        while parent_ids := await self._queue.take_ended_parents():
            await asyncio.gather(*map(self.pass_on, parent_ids))

    async def pass_on(self, parent_id: str) -> None:
        """Give this ended job's outputs to the jobs that wait for it. Call it before removing either."""
        while jobs := await self._queue.dependents(parent_id):
            parent = await self._queue.get(parent_id)
            served = await asyncio.gather(*(self._serve(job, parent_id, parent) for job in jobs))
            if not any(served):
                return

    async def _serve(self, job: Job, parent_id: str, parent: Job | None) -> bool:
        """Returns whether the job has stopped waiting for this parent."""
        position = [source.parent for source in job.order.sources].index(parent_id)
        try:
            seeds: dict[int, int] = {}
            size = 0
            if position not in job.parent_seeds:
                seeds, size = await self._copy_outputs(job, parent_id, parent)
            complete = await self._queue.supply(job, parent_id, seeds, size)
            if complete:
                await self._plan(complete)
        except _ModelUnknown:
            return False
        except _ParentUnusable as reason:
            # Another API may have made the copies since the job was read, and then it needs no parent.
            message = f"It waited for {parent_id}, which {reason}."
            await self._fail(job, message, None, "dependency_failed", unless_copied=position)
        except InputError as error:
            await self._fail(job, str(error), error.param, error.code)
        except Unavailable:
            raise
        except Exception:  # If the job stayed blocked, it would be tried for ever.
            log.exception("A fault in planning a job", extra={"job": job.id})
            failure = Failure(message="The server met an unexpected error.", code="internal_error")
            await self._queue.fail_blocked(job, failure)
        return True

    async def _copy_outputs(self, job: Job, parent_id: str, parent: Job | None) -> tuple[dict[int, int], int]:
        """Returns each copy's seed, by its position among the job's files, and the bytes of them all."""
        if parent is None:
            raise _ParentUnusable("was erased")
        if parent.status is not Status.SUCCEEDED:
            raise _ParentUnusable("was canceled" if parent.status is Status.CANCELED else "failed")
        seeds = {}
        size = 0
        for position, source in enumerate(job.order.sources):
            if source.parent != parent_id:
                continue
            if source.index >= len(parent.outputs):
                raise _ParentUnusable(f"has no output {source.index}")
            output = parent.outputs[source.index]
            data = await asyncio.to_thread(self._store.get, output.key)
            if data is None:
                raise _ParentUnusable("has lost its outputs")
            await asyncio.to_thread(self._store.put, job.order.files[position], data, output.content_type)
            seeds[position] = output.seed
            size += len(data)
        if await self._queue.get(job.id) is None:  # It was erased while its copies were being made.
            await asyncio.to_thread(self._store.delete, job.order.files)
        return seeds, size

    async def _plan(self, job: Job) -> None:
        model = self._models.get(job.model)
        if model is None:
            raise _ModelUnknown
        order = job.order
        attachments = []
        for position, (key, source) in enumerate(zip(order.files, order.sources, strict=True)):
            data = await asyncio.to_thread(self._store.get, key)
            if data is None:
                raise InputError("One of the job's input files is gone from the store.", code="input_missing")
            attachments.append(Attachment(data, source.label, job.parent_seeds.get(position, source.seed)))
        plan = await self._planner.plan(model, model.parse(order.input), attachments)
        planned = order.model_copy(
            update={
                "input": plan.input,
                "outputs": plan.outputs,
                "steps": plan.steps,
                "warnings": [*order.warnings, *plan.warnings],
                "sources": [],
            }
        )
        await self._queue.unblock(job, planned, plan.cost, native_only=plan.native_only)

    async def _fail(
        self, job: Job, message: str, param: str | None, code: str, unless_copied: int | None = None
    ) -> None:
        failure = Failure(message=message, type=BadRequest.type, param=param, code=code)
        if await self._queue.fail_blocked(job, failure, unless_copied):
            log.info(f"Job failed: {code}", extra={"job": job.id})
