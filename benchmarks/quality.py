"""Each lossy mode's PSNR against the exact picture, on the trained miniature. It is not the real model's.

python -m benchmarks.quality

Without a GPU only the ways of skipping steps are measured, against fp32.
"""

import statistics
from typing import Any

import numpy as np
import torch

from harness.full_size import LOSSY, Bench
from harness.small_checkpoint import psnr
from inkmill.pipeline.diffusion.request.computed_steps import general_steps
from inkmill.pipeline.diffusion.runtime.calibration import calibrate

SCENES = [
    f"a {size} {colour} {shape} on a {ground} background"
    for size, colour, ground in [
        ("large", "red", "white"),
        ("small", "yellow", "blue"),
        ("large", "green", "black"),
    ]
    for shape in ("circle", "square", "triangle", "star")
]
STEPS = 40


def draw(bench: Bench, jobs: list[dict[str, Any]], **request: Any) -> tuple[list[bytes], float]:
    """The pictures, and the passes that each took on average."""
    tasks, passes = [bench.start(**job, **request, num_inference_steps=STEPS) for job in jobs], 0
    while batch := [task.samples[0] for task in tasks if task.samples[0].step < STEPS]:
        bench.engine.step(batch)
        passes += len(batch)
    return bench.finish(*tasks), passes / len(jobs)


def main() -> None:
    bench = Bench("sandbox", precision="bf16" if torch.cuda.is_available() else "fp32")
    scenes = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(SCENES)]
    jobs = scenes + [
        {"prompt": "make it pink", "files": [data], "seed": 99} for data in draw(bench, scenes)[0]
    ]
    exact, _ = draw(bench, jobs)
    print(f"Median dB against {bench.engine.provenance.precision} on {bench.engine.provenance.device}")

    def show(name: str, pictures: list[bytes], passes: float) -> None:
        scores = list(map(psnr, pictures, exact))
        halves = (statistics.median(half) for half in (scores[: len(scenes)], scores[len(scenes) :]))
        print(
            "{}: scenes {:.1f}, edits {:.1f}, worst {:.1f}, {:.1f} passes".format(
                name, *halves, min(scores), passes
            )
        )

    samples = bench.model.architecture.examples
    every_step = {"num_inference_steps": STEPS, "steps_computed": list(range(STEPS))}
    calibration = calibrate(
        bench.engine, [bench.task(prompt=each, seed=99, **every_step) for each in samples]
    )
    for count in (20, 12, 7):
        choices = {
            "calibrated": calibration.steps[count],
            "general": general_steps(STEPS, count),
            "evenly spaced": np.linspace(0, STEPS - 1, count).round().astype(int).tolist(),
        }
        for name, computed in choices.items():
            show(f"steps_computed {count}, {name}", *draw(bench, jobs, steps_computed=computed))
    for threshold in (0.02, 0.05, 0.1, 0.2):
        show(f"step_cache {threshold}", *draw(bench, jobs, step_cache=threshold))
    for name, choices in LOSSY.items() if torch.cuda.is_available() else ():
        show(name, *draw(Bench("sandbox", **choices), jobs))


if __name__ == "__main__":
    main()
