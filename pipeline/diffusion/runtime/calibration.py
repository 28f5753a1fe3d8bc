"""Finds the steps on which the transformer should run, so that the forecasts between them stray the least.

This follows DPCache (arXiv 2602.22654). A run that computes every step shows how far each possible forecast
would have moved the latents from their true path, and a dynamic program picks the steps with the least total.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray

from inkmill.pipeline.diffusion.request.calibration_store import Calibration
from inkmill.pipeline.diffusion.runtime import sampler
from inkmill.pipeline.diffusion.runtime.engine import DiffusionEngine
from inkmill.pipeline.diffusion.task import Computed, ImageTask
from inkmill.pipeline.errors import GenerationError

# [older, newer, next]: the error of forecasting from the first two computed steps, up to the next one.
Errors = NDArray[np.float64]


def calibrate(engine: DiffusionEngine, tasks: Iterable[ImageTask]) -> Calibration:
    """Find the best steps from `tasks`, which each have one output and compute every step."""
    errors = np.mean([_forecast_errors(engine, task) for task in tasks], axis=0)
    if not np.isfinite(errors).all():
        raise GenerationError(
            "The model's output was not a number, so no steps can be chosen.", code="not_finite"
        )
    return Calibration(steps=dict(best_steps(errors)))


def best_steps(errors: Errors) -> Mapping[int, list[int]]:
    """The best steps for each count. Steps 0 and 1 are always computed, since a forecast needs two."""
    steps = len(errors)
    best = {1: [0]}
    # For each pair of latest steps, the path to it that has the least error so far.
    paths = {(0, 1): (0.0, [0, 1])}
    for count in range(2, steps + 1):
        best[count] = min((total + errors[*pair, steps], path) for pair, (total, path) in paths.items())[1]
        longer: dict[tuple[int, int], tuple[float, list[int]]] = {}
        for (older, newer), (total, path) in paths.items():
            for following in range(newer + 1, steps):
                candidate = total + errors[older, newer, following]
                if candidate < longer.get((newer, following), (math.inf,))[0]:
                    longer[newer, following] = (candidate, [*path, following])
        paths = longer
    return best


@torch.inference_mode()
def _forecast_errors(engine: DiffusionEngine, task: ImageTask) -> Errors:
    (sample,) = task.samples
    steps = sample.steps
    sigmas = task.recipe.sigmas
    history: list[Computed] = []
    velocities = []
    engine.start(task)
    try:
        while sample.step < steps:
            engine.step([sample])
            history.append(sample.history[-1])
            assert sample.velocity is not None
            velocities.append(sample.velocity)
        errors = torch.zeros(steps, steps, steps + 1, device=sample.latents.device)
        for older, newer in combinations(history, 2):
            drift = torch.zeros_like(sample.latents)
            for step in range(newer.step + 1, steps):
                hidden = sampler.forecast([older, newer], step)
                miss = sampler.guided_velocity(engine.denoiser, task.recipe, hidden, step) - velocities[step]
                drift.add_(miss, alpha=sigmas[step + 1] - sigmas[step])
                errors[older.step, newer.step, step + 1] = drift.square().mean().sqrt()
    finally:
        engine.release(task)
    return errors.double().cpu().numpy()
