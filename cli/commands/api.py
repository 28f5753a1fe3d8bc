"""`inkmill api`."""

import argparse
import logging
from functools import partial

from inkmill.cli.flags import SECTIONS, Subparsers, add_settings, read_settings
from inkmill.infra.settings.model import EngineSection
from inkmill.infra.settings.service import SigningSection, UpSection, WorkerSection
from inkmill.infra.settings.upstream import UpstreamSection

log = logging.getLogger(__name__)


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("api", help="run the API alone", description="Run the API alone.")
    add_settings(
        parser, set(SECTIONS) - {EngineSection, UpstreamSection, WorkerSection, SigningSection, UpSection}
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    import uvloop

    from inkmill.api.models import Models
    from inkmill.api.process import serve
    from inkmill.cli import wiring
    from inkmill.infra.logs import logging_as

    settings = read_settings(args)
    with logging_as("api", settings):
        database = wiring.open_database(settings)
        opened, faults = wiring.try_each_model(settings, wiring.open_model)
        for name, fault in faults.items():
            log.error("A model cannot be opened", extra={"model": name, "cause": fault})
        sharing = [wiring.model_name(own) for own in wiring.each_model(settings) if settings.models]
        models = Models(opened | wiring.open_more_models(settings), sharing)
        uvloop.run(serve(models, database, settings, partial(wiring.open_family, settings)))
    return 0
