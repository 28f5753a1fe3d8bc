"""`inkmill up`."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from inkmill.cli.flags import SECTIONS, Subparsers, add_settings, calls_for_sandbox, read_settings
from inkmill.infra.settings import Settings

if TYPE_CHECKING:
    from inkmill.pipeline.family import Model


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "up",
        help="run the whole service on this machine",
        description="Run the whole service on this machine: Redis, the store, the API and workers.",
    )
    add_settings(parser, SECTIONS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from inkmill.infra.logs import logging_as

    with logging_as("up", read_settings(args)):
        return _supervise(args)


def _supervise(args: argparse.Namespace) -> int:
    from inkmill.cli.commands.migrate import migrate
    from inkmill.cli.up.supervisor import Announcement, Supervisor
    from inkmill.infra.settings.section import comma_separated
    from inkmill.pipeline.checkpoint import SANDBOX
    from inkmill.pipeline.device.gpus import gpus

    settings = read_settings(args)
    notes = []
    if calls_for_sandbox(settings):
        settings = read_settings(args, model=SANDBOX)
        notes.append(f"No GPU and no --model, so this serves {SANDBOX}, the miniature in the package.")

    choices = comma_separated(settings.device or "") or [
        f"cuda:{index}" for index in range(0, len(gpus()), settings.gpus)
    ]
    devices = [choices[index % len(choices)] if choices else None for index in range(settings.workers)]

    def check() -> Announcement:
        from inkmill.cli.wiring import each_more_model, model_name, try_each_model

        found, faults = try_each_model(settings, partial(_check_model, devices, bool(settings.models)))
        notes.extend(f"{name}: {model.description}" for name, model in found.items())
        notes.extend(f"{name} is not served: {fault}" for name, fault in faults.items())
        if others := ", ".join(map(model_name, each_more_model(settings))):
            notes.append(
                f"This starts no worker for {others}. Run `inkmill worker` for each, "
                "or give all the models to --models, so that they share this device."
            )
        able = (name for name, model in found.items() if _runs_the_sample(model))
        return Announcement(next(able, None), notes)

    return Supervisor(settings, devices).run(partial(migrate, settings), check)


def _check_model(devices: Sequence[str | None], shares: bool, settings: Settings) -> "Model":
    """Open the model. Raises SetupError if it cannot be opened or cannot run there."""
    from inkmill.cli import wiring
    from inkmill.pipeline.family import NativeModel

    model = wiring.open_worker_model(settings) if settings.workers else wiring.open_model(settings)
    for device in () if settings.upstream else set(devices):
        own = settings.model_copy(update={"device": device})
        options = wiring.shared_options(model, own) if shares else wiring.engine_options(own)
        cast(NativeModel, model).check_device(options)
    return model


def _runs_the_sample(model: "Model") -> bool:
    from inkmill.cli.up.supervisor import SAMPLE_INPUT
    from inkmill.pipeline.errors import InputError

    try:
        model.parse(dict(SAMPLE_INPUT))
    except InputError:
        return False
    return True
