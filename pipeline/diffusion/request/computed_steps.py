"""Chooses the steps on which the transformer runs, when a job gives only their count. No torch here."""

import numpy as np

from inkmill.pipeline.declared import refusal
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.request.calibration_store import Calibrations
from inkmill.pipeline.pictures.sizes import Size

# The best 20 steps of 40 for Qwen-Image-2.1, as github.com/fractalyze/frontier-benchmark published them.
# They are dense while the composition forms, sparse in the middle, and dense again for the last details.
TWENTY_OF_FORTY = (0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 14, 17, 20, 23, 27, 31, 34, 36, 38, 39)


def check_steps(request: Request, steps: int) -> None:
    """Raise InputError if `steps_computed` does not suit a job of so many steps."""
    asked = request.steps_computed
    if isinstance(asked, int) and not 1 <= asked <= steps:
        raise refusal(request, "steps_computed", f"it should be from 1 to the job's {steps} steps")
    needs_first = request.init_image is None or not asked
    if isinstance(asked, list) and ((needs_first and 0 not in asked) or max(asked) >= steps):
        rule = f"it should include step 0, and the job's {steps} steps are numbered up to {steps - 1}"
        raise refusal(request, "steps_computed", rule)


def choose_steps(
    architecture: Architecture,
    request: Request,
    size: Size,
    calibrations: Calibrations | None,
    warnings: list[str],
) -> list[int] | None:
    """The steps to compute, or None if all are. `request` has its final step count. It may block."""
    asked = request.steps_computed
    steps = request.num_inference_steps
    first = request.first_step
    if isinstance(asked, list):
        return sorted({max(step, first) for step in asked} | {first})
    if asked is None or asked >= steps - first:
        return None
    if first:  # Calibrations are of whole schedules.
        return [first + step for step in general_steps(steps - first, asked)]
    # The operator's own calibration comes first, since it may be of a fine-tune with the published name.
    calibrated = calibrations.steps(architecture.checkpoint, request) if calibrations else {}
    known = calibrated.get(asked) or architecture.published_steps(request, size, asked)
    if known:
        return list(known)
    warnings.append(
        f"input.steps_computed is {asked}, and no steps have been calibrated for these weights and this "
        "kind of job, so a general choice was made. `inkmill calibrate` finds better ones."
    )
    return general_steps(steps, asked)


def general_steps(steps: int, count: int) -> list[int]:
    """The published schedule's shape, stretched to any number of steps."""
    shape = np.array(TWENTY_OF_FORTY) / TWENTY_OF_FORTY[-1]
    wanted = np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(shape)), shape) * (steps - 1)
    chosen: list[int] = []
    for index, position in enumerate(wanted):
        earliest = chosen[-1] + 1 if chosen else 0
        latest = steps - (count - index)
        # The first forecast needs two computed steps before it.
        chosen.append(index if index < 2 else min(max(round(position), earliest), latest))
    return chosen
