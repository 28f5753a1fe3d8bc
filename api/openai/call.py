"""Ties a blocking request to its job.

The SDKs retry a lost connection or a 5xx with no idempotency key. So a job is canceled when its caller hangs
up, and a failure that a retry would repeat says `x-should-retry: false`.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from fastapi import Request

from inkmill.api.http.auth import Caller
from inkmill.api.http.headers import read_idempotency_key
from inkmill.api.http.streaming import while_connected
from inkmill.api.openai.translation import Translation
from inkmill.api.service import Service, service_of
from inkmill.infra.errors import BadRequest, Conflict, ServiceError, Unavailable
from inkmill.infra.queue.job import Job, Status
from inkmill.pipeline.errors import InputError

_FIELD = re.compile(r'(?<![\w"])input\.([a-z]\w*)')


@dataclass(frozen=True)
class Call:
    """A request on one of OpenAI's routes, with the job that was submitted for it."""

    request: Request
    caller: Caller
    job_id: str
    resumable: bool  # it has an idempotency key, so a retry finds the same job

    @property
    def service(self) -> Service:
        return service_of(self.request)

    @classmethod
    async def start(
        cls, request: Request, caller: Caller, translation: Translation, *, listened: bool = False
    ) -> Self:
        key = read_idempotency_key(request)
        try:
            job = await service_of(request).submissions.submit(
                caller,
                translation.job,
                idempotency_key=key,
                uploads=translation.uploads,
                warnings=translation.warnings,
                listened=listened,
            )
        except Conflict as conflict:
            raise _final(conflict) from None
        except (InputError, BadRequest) as error:
            # Name the field as the caller wrote it: at the top level, and perhaps by another name.
            if error.param and error.param.startswith("input."):
                respell = partial(_FIELD.sub, lambda found: translation.spelt.get(found[1], found[1]))
                error.args = (respell(str(error)) + translation.note,)
                error.param = respell(error.param)
            raise
        return cls(request, caller, job.id, resumable=key is not None)

    async def result(self) -> Job:
        """Wait for the job, and return it if it succeeded."""

        async def wait() -> Job:
            async with self.holding():
                return succeeded(await self.service.jobs.wait(self.caller, self.job_id, None))

        return await while_connected(self.request.receive, wait())

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        """Cancel the job if the block ends early, unless an idempotency key lets a retry collect it."""
        try:
            yield
        except BaseException:
            if not self.resumable:
                with suppress(ServiceError):
                    await self.service.jobs.cancel(self.caller, self.job_id)
            raise


def succeeded(job: Job) -> Job:
    """Return `job` if it succeeded, and otherwise raise the error to answer with."""
    if job.status is Status.SUCCEEDED:
        return job
    if not job.status.ended:
        raise Unavailable(
            "This server is stopping. Send the request again.", code="stopping", cause="SIGTERM"
        )
    if job.status is Status.CANCELED or job.error is None:
        raise _final(Conflict(f"Job {job.id} was canceled.", code="job_canceled"))
    kind = BadRequest if job.error.type == BadRequest.type else ServiceError
    raise _final(
        kind(f"Job {job.id} failed: {job.error.message}", param=job.error.param, code=job.error.code)
    )


def _final(error: ServiceError) -> ServiceError:
    error.headers["x-should-retry"] = "false"
    return error
