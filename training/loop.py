"""The time-boxed training loop that every stage runs."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor

from training.optimizer import Optimizer

log = logging.getLogger(__name__)
REPORTS = 12


@dataclass(frozen=True)
class Lesson:
    """One shape of batch. `loss` draws a fresh batch on the device, and never waits for the device."""

    topic: str  # Losses are reported by topic.
    share: float
    loss: Callable[[], Tensor]


@dataclass(frozen=True)
class Budget:
    """How long a stage trains, and at what learning rate."""

    seconds: float
    peak_rate: float
    steps: float = math.inf  # Where this ends the stage, the schedule does not depend on the clock.

    def spent(self, seconds: float, steps: int) -> float:
        by_steps = self.steps < math.inf and seconds < self.seconds
        return steps / self.steps if by_steps else seconds / self.seconds

    def rate(self, spent: float) -> float:
        """A short warm-up, a plateau, and a long straight fall to zero."""
        return self.peak_rate * min(0.02 + spent / 0.02, 1, (1 - spent) / 0.7)


def train(lessons: Sequence[Lesson], optimizer: Optimizer, budget: Budget, random: Random) -> None:
    # For each topic, the sum of its losses and their count.
    tallies: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, device=optimizer.rate.device))
    actions: list[Callable[[], None]] = [partial(_learn, lesson, tallies[lesson.topic]) for lesson in lessons]
    actions.append(optimizer.step)
    *learners, update = _as_graphs(actions) if optimizer.rate.is_cuda else actions
    shares = [lesson.share for lesson in lessons]
    start, steps, reports = time.monotonic(), 0, 0
    while (spent := budget.spent(time.monotonic() - start, steps)) < 1:
        if spent * REPORTS >= reports:
            _report(steps, tallies)
            reports += 1
        optimizer.rate.fill_(budget.rate(spent))
        random.choices(learners, shares)[0]()
        update()
        steps += 1
        if steps % 16 == 0:
            optimizer.rate.item()  # Waits for the device, so that the clock measures work done.
    _report(steps, tallies)


def _learn(lesson: Lesson, tally: Tensor) -> None:
    loss = lesson.loss()
    loss.backward()
    tally[0] += loss.detach()
    tally[1] += 1


def _as_graphs(actions: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
    """Record the steps as CUDA graphs, because a model this small is limited by launching kernels."""
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    stream.wait_stream(torch.cuda.current_stream())
    graphs = [torch.cuda.CUDAGraph() for _ in actions]
    with torch.cuda.stream(stream):
        for action in actions:
            action()  # Compiles and plans. The rate is still zero, so no weight moves.
        stream.synchronize()
        for action, graph in zip(actions, graphs, strict=True):
            graph.capture_begin(pool)
            action()
            graph.capture_end()
    torch.cuda.synchronize()
    return [graph.replay for graph in graphs]


def _report(steps: int, tallies: dict[str, Tensor]) -> None:
    losses = {topic: float(tally[0] / tally[1]) for topic, tally in tallies.items() if tally[1]}
    log.info("step %d: %s", steps, ", ".join(f"{topic} {loss:.5f}" for topic, loss in losses.items()))
    if not all(math.isfinite(loss) for loss in losses.values()):
        raise FloatingPointError(f"Training diverged before step {steps}. Lower --rate.")
    for tally in tallies.values():
        tally.zero_()
