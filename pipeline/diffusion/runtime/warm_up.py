"""The warm-up: jobs that reach every kernel, and then one that measures the device's pace."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import JsonValue

from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.runtime.preparation import Preparer
from inkmill.pipeline.engine import Engine, Sample, Task
from inkmill.pipeline.errors import GenerationError, InputError, SetupError
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.pictures.write import write_picture

_OWNER = "\0warm-up"

TaskMaker = Callable[[Request, Sequence[bytes], str, Sequence[int]], Task]


def warm_up(engine: Engine, preparer: Preparer, task_for: TaskMaker) -> float:
    """Run the warm-up, and give the seconds that this engine takes for each unit of cost."""

    def run(fields: Mapping[str, Any], files: Sequence[bytes] = ()) -> float:
        # Unchecked, since even a model that only edits is timed with no reference.
        return _run(engine, task_for(preparer.request_type.model_construct(**fields), files, _OWNER, [0]))

    architecture = preparer.architecture
    side = max(architecture.defaults.resolution, architecture.least_resolution)
    if preparer.denoiser.device.type == "cpu":  # nothing to compile, and a full-size job takes minutes
        side = min(side, 256)
    plain: dict[str, JsonValue] = {"prompt": "warm", **Size(side, side).floored()._asdict(), "seed": 0}
    plain |= {"images": [], "resolution": side, "num_inference_steps": 1, "sigmas": [1.0]}
    plain["true_cfg_scale"] = architecture.defaults.true_cfg_scale
    white = write_picture(np.full((32, 32, 4), 255, np.uint8), "png", model="", seed=0).data
    try:
        if max(architecture.references):
            with suppress(InputError):  # A small card may have no room for a reference.
                run(plain | {"images": ["white"]}, [white])
        else:
            run(plain)
        three_steps: dict[str, JsonValue] = {"num_inference_steps": 3, "sigmas": [1.0, 0.75, 0.5]}
        return run(plain | three_steps | {"steps_computed": [0, 1]})
    except (GenerationError, InputError) as error:
        raise SetupError(f"The model failed its warm-up. {error}") from error


def _run(engine: Engine, task: Task) -> float:
    (sample,) = task.samples
    cost = sample.steps * sample.step_cost + sample.finish_cost
    engine.start(task)
    _wait(engine, sample)
    began = time.perf_counter()
    while sample.step < sample.steps:
        engine.step([sample])
    frame = engine.finish(sample)
    _wait(engine, sample)
    seconds = time.perf_counter() - began
    frame.encode()
    engine.release(task)
    return seconds / cost


def _wait(engine: Engine, sample: Sample) -> None:
    """Wait until the device has done all that was asked of it, by encoding a preview."""
    preview = engine.preview(sample)
    assert preview
    preview.encode()
