"""Scaling on `desired_workers` against scaling on counts of jobs, simulated with an H100's costs."""

import io
import math
import random
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.fleet.rig import Json, run
from benchmarks.fleet.simulated_fleet import Outcome, Policy, SimulatedFleet
from benchmarks.report import Report
from harness.random_checkpoint import Shape, write_configuration
from inkmill.infra.queue.fleet import Load
from inkmill.infra.settings.api import ScalingSection
from inkmill.pipeline import catalog
from inkmill.pipeline.family import Attachment, Limits

DEFAULTS = ScalingSection()
HOURS = 2
JOBS_A_WORKER = (1, 4, 16, 64)  # the settings of KEDA's `listLength` that are tried
MIX: list[tuple[float, Json]] = [
    (0.50, {}),
    (0.20, {"size": "512x512", "num_inference_steps": 20}),
    (0.15, {"images": ["one"]}),
    (0.07, {"true_cfg_scale": 4}),
    (0.06, {"n": 4}),
    (0.02, {"size": "2048x2048"}),
]
# The work that arrives, as a share of what the largest fleet can do. A run's time goes from 0 to 1.
TRAFFIC: dict[str, Callable[[float], float]] = {
    "steady": lambda at: 0.6,
    "wave": lambda at: 0.05 + 0.65 * math.sin(math.pi * at) ** 2,
    "bursts": lambda at: 0.7 if at * 3 % 1 > 0.75 else 0.1,
}


def h100_costs() -> list[float]:
    """The GPU-seconds of each job in the mix, as the API prices it for the published model."""
    Image.new("RGB", (1024, 1024)).save(picture := io.BytesIO(), "png")
    with tempfile.TemporaryDirectory() as folder:
        model = catalog.open_model(str(write_configuration(Path(folder), Shape())), None, Limits())
        return [
            model.plan(
                model.parse({"prompt": ""} | fields),
                [Attachment(picture.getvalue(), "")] * ("images" in fields),
            ).cost
            for _, fields in MIX
        ]


def arrivals(
    traffic: Callable[[float], float], workers: int, costs: list[float], seed: int
) -> list[tuple[float, float]]:
    """A Poisson stream at the full fleet's rate, thinned to `traffic`."""
    chance, shares, jobs, now = random.Random(seed), [share for share, _ in MIX], [], 0.0
    rate = workers / statistics.fmean(costs, shares)
    while (now := now + chance.expovariate(rate)) < 3600 * HOURS:
        if chance.random() < traffic(now / 3600 / HOURS):
            jobs.append((now, chance.choices(costs, shares)[0]))
    return jobs


def by_desired_workers(load: Load) -> int:
    return load.desired_workers(DEFAULTS.target_utilization, DEFAULTS.target_wait_seconds)


def by_queue_length(jobs_a_worker: int, load: Load) -> int:
    return math.ceil(load.queued / jobs_a_worker)


def by_unfinished_jobs(load: Load) -> int:
    return load.queued + load.running


def figures(outcome: Outcome) -> dict[str, float]:
    return {
        "mean_wait_s": statistics.fmean(outcome.waits),
        "p95_wait_s": statistics.quantiles(outcome.waits, n=20)[-1],
        "gpu_hours": outcome.gpu_hours,
        "most_workers": outcome.most_workers,
    }


def compare_policies(report: Report, size: int, costs: list[float], start_seconds: int, seed: int) -> None:
    """Every policy on every kind of traffic, with at most `size` workers."""
    policies: dict[str, Policy] = {
        "desired_workers": by_desired_workers,
        "queued + running": by_unfinished_jobs,
    }
    policies |= {f"queue length / {each}": partial(by_queue_length, each) for each in JOBS_A_WORKER}
    for shape, traffic in TRAFFIC.items():
        jobs = arrivals(traffic, size, costs, seed)
        work_hours = sum(cost for _, cost in jobs) / 3600
        print(f"\nAt most {size} workers, {shape}: {len(jobs):,} jobs, {work_hours:.1f} GPU-hours of work")
        results = []
        for name, policy in policies.items():
            fleet = SimulatedFleet(
                policy, size, start_seconds, DEFAULTS.arrival_window_seconds, random.Random(seed)
            )
            results.append(figures(fleet.run(jobs)))
            print(f"  {name:18}", *(f"{key} {value:<8.4g}" for key, value in results[-1].items()))
        ours, *rivals = results
        better = sum(all(rival[key] < ours[key] for key in ("mean_wait_s", "gpu_hours")) for rival in rivals)
        report.add(f"{size} workers, {shape}: rivals both quicker and cheaper", better, at_most=0, **ours)


def measure(report: Report, workers: int, start_seconds: int, seed: int) -> None:
    costs = h100_costs()
    report.add(
        "GPU-seconds for a 1024x1024 job of 40 steps", costs[0], cheapest=min(costs), dearest=max(costs)
    )
    for size in (workers // 100, workers // 10, workers):
        compare_policies(report, size, costs, start_seconds, seed)


if __name__ == "__main__":
    run(measure, __doc__, workers=1000, start_seconds=120, seed=1)
