"""A job's place on the device, from its arrival at the runner to its last frame."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from inkmill.infra.queue.job import Priority
from inkmill.pipeline.engine import Frame, Sample, Task
from inkmill.worker.guests import Remainder


@dataclass(eq=False)
class Ticket:
    """The event loop sets `watched` and `canceled`, and the device's thread writes the rest."""

    task: Task
    owner: str = ""
    priority: Priority = Priority.NORMAL
    guest: bool = False  # It takes turns with the jobs that came before it: see guests.py.
    alone: bool = False  # It was in a crash, so it shares the device with nothing.
    begun: bool = False
    began_at: float = 0.0  # on the monotonic clock
    removed: bool = False  # The runner is done with it.
    watched: bool = False  # Someone waits for a preview. Making one clears it.
    canceled: bool = False
    preview: tuple[int, int, Frame] | None = None  # an output's index, its step and its picture
    previewed_steps: dict[int, int] = field(default_factory=dict)  # by the output's index
    largest_batch: int = 0
    prepared_at: float = field(default_factory=time.monotonic)
    delivered_at: float = 0.0  # when its latest output left the device
    model_seconds: float = 0.0  # It waited so long for its model, on a shared device.
    results: asyncio.Queue[tuple[int, Frame] | Exception | None] = field(default_factory=asyncio.Queue)

    @cached_property
    def urgent(self) -> bool:
        """It takes over from the others at the next step."""
        return self.priority is Priority.HIGH

    @property
    def unfinished(self) -> list[Sample]:
        return [sample for sample in self.task.samples if sample.step < sample.steps]

    @property
    def stalest(self) -> Sample:
        """The sample that has come furthest since its last preview."""
        return max(self.unfinished, key=lambda each: each.step - self.previewed_steps.get(each.index, 0))

    @property
    def computed(self) -> bool:
        return not self.unfinished

    @property
    def writing(self) -> bool:
        return any(not sample.tokens for sample in self.unfinished)

    @property
    def runs_dry_at(self) -> float:
        """When a listener would have heard all of it so far. One that has not begun comes before any."""
        return self.began_at + self.task.lasts_seconds

    @property
    def text(self) -> str:
        return self.task.text

    @property
    def steps_done(self) -> int:
        """The steps that have been taken, summed over its samples."""
        return sum(sample.step for sample in self.task.samples)

    @property
    def cost(self) -> float:
        return self.task.cost

    @property
    def remainder(self) -> Remainder:
        unfinished = self.unfinished
        cost_left = self.task.cost
        if self.begun:
            cost_left = sum(
                (each.steps - each.step) * each.step_cost + each.finish_cost for each in unfinished
            )
        steps = max((sample.steps - sample.step for sample in unfinished), default=0)
        step_cost = sum(sample.step_cost for sample in unfinished)
        return Remainder(cost_left, steps, self.begun, self.urgent, step_cost, self.owner, self.guest)

    @property
    def gpu_seconds(self) -> float:
        return self.task.gpu_seconds

    @property
    def timings(self) -> Mapping[str, float]:
        others = self.delivered_at - self.prepared_at - self.model_seconds - self.gpu_seconds
        return {
            "model_seconds": self.model_seconds,
            "steps_seconds": self.gpu_seconds,
            "other_jobs_seconds": max(0, others),
        }

    @property
    def lora_digests(self) -> Mapping[str, str]:
        return self.task.lora_digests

    def cancel(self) -> None:
        """Have the runner take it off the device before the next step."""
        self.canceled = True

    async def frames(self) -> AsyncIterator[tuple[int, Frame]]:
        """Each output's index and frame, as it is made. It ends early if the ticket is canceled.

        Raises GenerationError if this job failed, and DeviceFault if the device did.
        """
        while (result := await self.results.get()) is not None:
            if isinstance(result, Exception):
                raise result
            yield result
