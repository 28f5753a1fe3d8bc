"""Timing on a GPU that runs at its power limit, where a short burst flatters whatever goes first."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from inkmill.pipeline.device.gpus import gpus


def gpu_and_torch() -> str:
    """It asks the driver, since torch would fix its allocator's settings before an engine has chosen them."""
    return f"{gpus()[0].name}, torch {torch.__version__}"


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def race(
    entrants: Mapping[str, Callable[[], object]], turn_seconds: float = 0.8, rounds: int = 3
) -> dict[str, float]:
    """Each entrant's median milliseconds a call. They take turns, long enough for the clocks to settle."""
    calls = {}
    for name, work in entrants.items():
        work()
        calls[name] = max(1, round(turn_seconds / seconds(work)))

    def turn(name: str) -> float:
        def repeat() -> None:
            for _ in range(calls[name]):
                entrants[name]()

        return 1000 * seconds(repeat) / calls[name]

    turns = [{name: turn(name) for name in entrants} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in turns) for name in entrants}


def graphed(work: Callable[[], object]) -> Callable[[], None]:
    """The same work with no launch cost."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def replay(keeps_its_tensors: object = work) -> None:
        graph.replay()

    return replay


def peak_gib(work: Callable[[], object]) -> float:
    """The most that torch's allocator took from the driver."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds(work)
    return torch.cuda.max_memory_reserved() / 2**30


def stepping(bench: Any, *tasks: Any) -> Callable[[], None]:
    """One step, for ever: each sample starts again when it ends."""
    samples = [sample for task in tasks for sample in task.samples]
    starts = [sample.latents for sample in samples]

    def one_step() -> None:
        for sample, start in zip(samples, starts, strict=True):
            if sample.step == sample.steps:
                sample.step = 0
                sample.latents = start
        bench.engine.step(samples)

    return one_step


def diffusers_step_ms(draw: Callable[..., object], steps: int = 12) -> float:
    """The mean of a pipeline's later steps, by when it has compiled and the clocks have settled."""
    ends: list[float] = []

    def note(*_: object) -> dict[str, object]:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
        return {}

    draw(num_inference_steps=steps + 6, output_type="latent", callback_on_step_end=note)
    return 1000 * (ends[-1] - ends[-1 - steps]) / steps
