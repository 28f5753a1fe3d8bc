"""`inkmill calibrate`: finds the best `steps_computed` for a checkpoint, and saves them in the store."""

import argparse
import json
from pathlib import Path
from typing import Any

from inkmill.cli.flags import Subparsers, add_settings, read_settings
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings.model import EngineSection, ModelSection
from inkmill.infra.settings.service import RedisSection, StoreSection
from inkmill.pipeline.errors import GenerationError, InputError

# For a checkpoint that suggests none of its own. They differ in subject, style and the amount of detail.
_PROMPTS = (
    "A studio photograph of a leather boot on a white background",
    "A close portrait of an old fisherman in the rain",
    'A shop front at night, with a neon sign that says "OPEN LATE"',
    "A watercolour of a mountain village in autumn",
    "A crowded market, seen from above",
    "A flat logo of a fox, in two colours",
    "A bowl of noodles with steam rising, in soft daylight",
    "An empty concrete museum hall with long shadows",
)
_INSTRUCTIONS = (
    "Make it a winter scene",
    "Replace the background with a plain white one",
    "Turn it into a pencil drawing",
    'Add a small sign that says "SALE"',
)
_OWN_FIELDS = ("prompt", "images", "n", "seed", "steps_computed", "step_cache")


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "calibrate",
        help="find the best steps to compute, for forecasting the rest",
        description="Draw sample prompts with every step computed, and find the steps that forecast the rest "
        "best. They are saved in the store, and serve every job of the same kind that gives steps_computed "
        "as a count. Give it the settings of a worker. It loads the model itself.",
    )
    parser.add_argument(
        "prompts", nargs="*", metavar="PROMPT", help="Like your users' own. Default: a few of ours."
    )
    parser.add_argument(
        "--image", action="append", type=Path, default=[], help="A reference, to calibrate edits."
    )
    parser.add_argument(
        "--input",
        type=_json_object,
        default={},
        metavar="JSON",
        help="""The kind of job, such as '{"num_inference_steps": 30, "true_cfg_scale": 4}'.""",
    )
    add_settings(parser, {ModelSection, RedisSection, StoreSection, EngineSection})
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from inkmill.cli import wiring
    from inkmill.infra.store import open_store
    from inkmill.pipeline.diffusion.model import PictureModel
    from inkmill.pipeline.local import Pipeline, plan_job

    settings = read_settings(args, gpus=1)
    model = wiring.open_model(settings)
    if not isinstance(model, PictureModel) or settings.upstream:
        raise Misconfigured(
            f"Only a native picture model forecasts its steps, and {model.family} is not run as one."
        )
    # A store that is away should be found out before the model loads.
    open_store(settings).exists("calibrations/none")
    prompts = args.prompts or (_INSTRUCTIONS if args.image else model.architecture.examples or _PROMPTS)
    try:
        kind = args.input | {"images": args.image}
        steps = plan_job(model, prompts[0], kind)[0].steps
        if steps < 3:
            raise Misconfigured(f"These jobs have {steps} steps, and forecasting needs at least 3.")
        from inkmill.pipeline.diffusion.runtime.calibration import calibrate

        engine: Any = model.load(wiring.engine_options(settings))
        pipeline = Pipeline(model, engine)
        every_step = list(range(steps))
        tasks: list[Any] = [
            pipeline.prepare(prompt, seed=seed, steps_computed=every_step, **kind)
            for seed, prompt in enumerate(prompts)
        ]
        request = tasks[0].recipe.request
        calibration = calibrate(engine, tqdm(tasks, "Calibrating", unit=" prompts", disable=None))
    except (InputError, GenerationError) as error:
        raise Misconfigured(str(error)) from None
    assert model.calibrations
    key = model.calibrations.save(model.architecture.checkpoint, request, calibration)
    for count in sorted({max(2, steps // 4), max(2, steps // 3), max(2, steps // 2)}):
        print(f"The best {count} of {steps} steps:", *calibration.steps[count])
    print(f"Saved those for every count as {key} in the store.")
    return 0


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it should be a JSON object of input fields")
    taken = [name for name in _OWN_FIELDS if name in value]
    if taken:
        raise argparse.ArgumentTypeError(f"it may not have {taken[0]}, which calibrating sets itself")
    return value
