"""Chooses the steps on which the transformer runs, when a job gives only their count. No torch here."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
from pydantic import BaseModel, ValidationError

from inkmill.pipeline.declared import refusal
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.request import Request
from inkmill.pipeline.pictures.sizes import Size

log = logging.getLogger(__name__)

# The best 20 steps of 40 for Qwen-Image-2.1, as github.com/fractalyze/frontier-benchmark published them.
# They are dense while the composition forms, sparse in the middle, and dense again for the last details.
TWENTY_OF_FORTY = (0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 14, 17, 20, 23, 27, 31, 34, 36, 38, 39)


class CalibrationStore(Protocol):
    """Where `inkmill calibrate` saves what it finds. The service's store is one."""

    def get(self, key: str) -> bytes | None: ...


class Calibration(BaseModel):
    """The best steps for one checkpoint and one kind of job."""

    format: Literal[1] = 1
    steps: dict[int, list[int]]  # by their count


def calibration_key(source: str, request: Request) -> str:
    """Jobs share a calibration if they agree in all that shapes the path from noise to picture."""
    kind = {
        "model": source,
        "schedule": [request.num_inference_steps, request.sigmas, request.terminal_shift],
        "guided": request.guided,
        "edit": bool(request.images),
        "loras": sorted(lora.name for lora in request.loras if lora.scale),
    }
    return f"calibrations/{hashlib.sha256(json.dumps(kind).encode()).hexdigest()[:32]}.json"


def check_steps(request: Request, steps: int) -> None:
    """Raise InputError if `steps_computed` does not suit a job of so many steps."""
    asked = request.steps_computed
    if isinstance(asked, int) and not 1 <= asked <= steps:
        raise refusal(request, "steps_computed", f"it should be from 1 to the job's {steps} steps")
    if isinstance(asked, list) and (0 not in asked or max(asked) >= steps):
        rule = f"it should include step 0, and the job's {steps} steps are numbered up to {steps - 1}"
        raise refusal(request, "steps_computed", rule)


def choose_steps(
    architecture: Architecture,
    request: Request,
    size: Size,
    store: CalibrationStore | None,
    warnings: list[str],
) -> list[int] | None:
    """The steps to compute, or None if all are. `request` has its final step count. It may block."""
    asked = request.steps_computed
    steps = request.num_inference_steps
    if isinstance(asked, list):
        return sorted(set(asked))
    if asked is None or asked == steps:
        return None
    key = calibration_key(architecture.checkpoint.source, request)
    # The operator's own calibration comes first, since it may be of a fine-tune with the published name.
    known = _calibrated(store, key, asked) or architecture.published_steps(request, size, asked)
    if known:
        return list(known)
    warnings.append(
        f"input.steps_computed is {asked}, and no steps have been calibrated for this kind of job, so a "
        "general choice was made. The operator can find better ones with `inkmill calibrate`."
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


def _calibrated(store: CalibrationStore | None, key: str, count: int) -> Sequence[int] | None:
    stored = store.get(key) if store else None
    if stored is None:
        return None
    try:
        return Calibration.model_validate_json(stored).steps.get(count)
    except ValidationError:
        log.warning("A calibration cannot be read. Run `inkmill calibrate` again.", extra={"key": key})
        return None
