"""The warm-up: jobs that reach every kernel, and then one that measures the device's pace."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
from pydantic import JsonValue

from inkmill.pipeline.engine import Engine
from inkmill.pipeline.errors import GenerationError, InputError, SetupError
from inkmill.pipeline.families.qwen_image_21.config import Config
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.pictures.write import write_picture

_OWNER = "\0warm-up"


def warm_up(engine: Engine, config: Config, device: torch.device) -> float:
    """The seconds that this engine takes for each unit of cost."""
    side = max(config.defaults.resolution, config.least_resolution)
    if device.type == "cpu":  # nothing to compile, and a full-size job takes minutes
        side = min(side, 256)
    plain: dict[str, JsonValue] = {"prompt": "warm", **Size(side, side).floored()._asdict(), "seed": 0}
    edit: dict[str, JsonValue] = {
        **plain,
        "images": ["white"],
        "negative_prompt": "",
        "num_inference_steps": 1,
        "resolution": side,
    }
    white = write_picture(np.full((32, 32, 4), 255, np.uint8), "png", model="", seed=0).data
    try:
        with suppress(InputError):  # a small card may have no room for a reference
            _run(engine, edit, [white])
        return _run(engine, plain | {"num_inference_steps": 4}, [])
    except (GenerationError, InputError) as error:
        raise SetupError(f"The model failed its warm-up. {error}") from error


def _run(engine: Engine, request: Mapping[str, JsonValue], files: Sequence[bytes]) -> float:
    task = engine.prepare(request, files, owner=_OWNER, indexes=[0])
    began, (sample,) = time.perf_counter(), task.samples
    engine.start(task)
    while sample.step < sample.steps:
        engine.step([sample])
    frame = engine.finish(sample)
    engine.preview(sample).encode()  # waits for the device
    seconds = time.perf_counter() - began
    frame.encode()
    engine.release(task)
    return seconds / task.cost
