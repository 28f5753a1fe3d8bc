"""What makes a worker's outputs: a model on its own device, or an upstream server."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Protocol

from inkmill.infra.queue.job import Job, Priority
from inkmill.pipeline.engine import Artifact, Provenance
from inkmill.worker.guests import Remainder


class Work(Protocol):
    """The outputs that one attempt has to make. Costs are in the unit of `Plan.cost`."""

    @property
    def begun(self) -> bool:
        """It has reached the model, so a crash may be its doing."""

    @property
    def computed(self) -> bool:
        """The model has done its part, and only uploads remain."""

    @property
    def remainder(self) -> Remainder: ...

    @property
    def lora_digests(self) -> Mapping[str, str]: ...

    @property
    def writes(self) -> bool:
        """Whether it may come to have any `text`."""

    @property
    def text(self) -> str: ...

    @property
    def steps_done(self) -> int:
        """The steps that have been taken, summed over its outputs."""

    @property
    def cost(self) -> float: ...

    @property
    def gpu_seconds(self) -> float: ...

    @property
    def timings(self) -> Mapping[str, float]:
        """How its time with the backend has been spent, in seconds."""

    @property
    def largest_batch(self) -> int: ...

    def may_deliver_within(self, seconds: float) -> bool:
        """Whether a draining worker should let it go on."""

    def artifacts(self, previews_wanted: asyncio.Event) -> AsyncGenerator[tuple[int, Artifact], None]:
        """Start, and give each output with its index. It ends early once canceled."""

    def cancel(self) -> None: ...


class Backend(Protocol):
    """Turns claimed jobs into files, and tells the work loop how many more it has room for."""

    @property
    def provenance(self) -> Provenance: ...

    @property
    def pace(self) -> float:
        """The seconds that this backend takes for one unit of cost."""

    @property
    def ready(self) -> bool:
        """Whether the model can be reached."""

    @property
    def takes_guests(self) -> bool:
        """Whether a short job can take turns with those that it is running."""

    @property
    def streams(self) -> int:
        """If its jobs are played as they are made, how many it runs side by side. Otherwise 0."""

    @property
    def hung(self) -> bool: ...

    @property
    def fault(self) -> Exception | None:
        """Why the worker has to exit, if it has."""

    async def start(self, on_change: Callable[[], None]) -> None:
        """Return once it can take jobs. It calls `on_change` when work moves on, or it may have room."""

    def room(self, unfinished: int, waiting: Sequence[Priority]) -> list[Priority]:
        """The priorities that may be claimed. `waiting` has those of the `unfinished` jobs not yet begun."""

    def prepare(self, job: Job, files: Sequence[bytes], indexes: Sequence[int]) -> Work:
        """It blocks, so it is called in a thread. Raises InputError."""
