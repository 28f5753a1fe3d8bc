"""Serves the models that workers bring, beside the declared ones, and notes those that failed to load."""

import asyncio
import logging
import time
from collections.abc import Callable, Container

from inkmill.api.service import Service
from inkmill.infra.queue.fleet import WorkerState
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Model

log = logging.getLogger(__name__)

Opener = Callable[[str, str, str | None], Model]  # from a family, a source and a revision

_RETRY_SECONDS = 60


class Discovery:
    """A model stays until this process ends, so that jobs are taken while its workers restart."""

    def __init__(self, service: Service, open_model: Opener) -> None:
        self._service = service
        self._open_model = open_model
        self._retry_at: dict[str, float] = {}
        self._warned_of: set[str] = set()

    async def discover(self) -> None:
        service = self._service
        workers, _ = await service.fleet.survey([])
        failed = {worker.model for worker in workers if worker.state is WorkerState.FAILED}
        sound = {worker.model for worker in workers if worker.state is not WorkerState.FAILED}
        service.models.failed = failed - sound
        self._warn_of_assumptions({worker.model for worker in workers if worker.state.ready})
        for worker in workers:
            known = worker.model in service.models or time.monotonic() < self._retry_at.get(worker.model, 0)
            if known or not (worker.family and worker.source):
                continue
            self._retry_at[worker.model] = time.monotonic() + _RETRY_SECONDS
            try:
                model = await asyncio.to_thread(
                    self._open_model, worker.family, worker.source, worker.revision
                )
            except SetupError as error:
                log.warning(
                    "A worker's model cannot be served", extra={"model": worker.model, "cause": str(error)}
                )
            else:
                service.models.add(worker.model, model)
                log.info("Serving a worker's model", extra={"model": worker.model})

    def _warn_of_assumptions(self, ready: Container[str]) -> None:
        """One of `--models` waits for its worker, which may refuse it for the same cause."""
        models = self._service.models
        for name, model in models.items():
            cause = getattr(model, "unreadable", None)
            if cause and name not in self._warned_of and (name in ready or name not in models.sharing):
                self._warned_of.add(name)
                log.warning(
                    "Assuming a model's published configuration", extra={"model": name, "cause": str(cause)}
                )
