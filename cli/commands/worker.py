"""`inkmill worker`."""

import argparse
import gc
import logging
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from inkmill.cli.flags import SECTIONS, Subparsers, add_settings, read_settings
from inkmill.cli.main import MISCONFIGURED, complain
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings.api import ApiSection, LimitSection, ScalingSection
from inkmill.infra.settings.service import UpSection
from inkmill.pipeline.errors import SetupError

if TYPE_CHECKING:
    from inkmill.infra.redis.database import Database
    from inkmill.infra.settings import Settings
    from inkmill.pipeline.device.arena import Arena
    from inkmill.worker.shared.process import SharedWorker

log = logging.getLogger(__name__)

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # Python's 700 makes the imports collect a thousand times.


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "worker",
        help="run one worker",
        description="Run one worker: on one device, or in front of --upstream.",
    )
    add_settings(parser, set(SECTIONS) - {ApiSection, LimitSection, ScalingSection, UpSection})
    parser.add_argument("--ready-file", type=Path, metavar="FILE", help="A file to make once it takes jobs.")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> NoReturn:
    # A container's first process ignores SIGTERM by default. The worker installs its own handler later.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    import httpx
    import uvloop

    from inkmill.cli import wiring
    from inkmill.infra.logs import logging_as
    from inkmill.worker.process import Worker

    settings = read_settings(args)
    try:
        with logging_as("worker", settings):
            database = wiring.open_database(settings)
            worker: Worker | SharedWorker
            if settings.models:
                worker = _shared_worker(settings, database)
            else:
                model, source = wiring.open_worker_model(settings), wiring.model_source(settings)
                worker = Worker(model, source, wiring.engine_options(settings), database, settings)
            code = 0 if uvloop.new_event_loop().run_until_complete(worker.run(args.ready_file)) else 1
    except (Misconfigured, SetupError) as error:
        code = complain(error)
    except Exception as error:  # It arose before any job, so its message holds no prompt.
        log.exception("The worker could not start", extra={"cause": str(error)[:500]})
        # Only the network may do better next time. Anything else would recur, so `up` must not restart it.
        code = 1 if isinstance(error, ConnectionError | TimeoutError | httpx.HTTPError) else MISCONFIGURED
    sys.stdout.flush()
    # A thread may be deep in a load, an upload or a hung kernel, and an orderly exit would wait for it.
    os._exit(code)


def _shared_worker(settings: "Settings", database: "Database") -> "SharedWorker":
    from inkmill.cli import wiring
    from inkmill.pipeline.engine import EngineOptions
    from inkmill.worker.shared.process import Served, SharedWorker

    def open_arena() -> "Arena":
        from inkmill.pipeline.device.arena import Arena
        from inkmill.pipeline.kernels.select import choose_setup

        device = choose_setup(EngineOptions(device=settings.device, precision="fp32")).device
        return Arena(device, settings.memory_gib)

    def open_served(own: "Settings") -> Served:
        model = wiring.open_worker_model(own)
        return Served(model, wiring.model_source(own), wiring.shared_options(model, own), own)

    served, faults = wiring.try_each_model(settings, open_served)
    return SharedWorker(list(served.values()), faults, open_arena, database)
