"""`inkmill migrate`."""

import argparse
import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from inkmill.cli.flags import SECTIONS, Subparsers, add_settings, read_settings
from inkmill.cli.up.embedded_redis import EmbeddedRedis, redis_url
from inkmill.infra.logs import logging_as
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import FORMAT
from inkmill.infra.redis.migrations import runner
from inkmill.infra.redis.migrations.step import Context, ModelFacts
from inkmill.infra.settings import Settings
from inkmill.infra.store import open_store

if TYPE_CHECKING:
    from inkmill.pipeline.family import Model


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "migrate",
        help="bring stored data to the present format",
        description="Bring stored data to the present format. Stop every API and worker first, and give "
        "this the API's settings. It is safe to interrupt, and to run again.",
    )
    add_settings(parser, SECTIONS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    with logging_as("migrate", settings), redis_url(settings) as url:
        migrated = migrate(settings, url)
    print(f"The data is now in format {FORMAT}." if migrated else "There is nothing to migrate.")
    return 0


def migrate(settings: Settings, url: str) -> bool:
    """Returns whether there was anything to do. Raises Misconfigured."""

    async def in_loop() -> bool:
        database = Database(url, settings.redis_replicas)
        context = Context(database, open_store(settings), _Models(settings), settings.adopt_store)
        try:
            return await runner.migrate(context)
        finally:
            await database.close()

    migrated = asyncio.run(in_loop())
    if settings.redis_url is None:
        EmbeddedRedis(settings.data).note_format()
    return migrated


class _Models:
    """Imports and opens the models only if a job needs them, since every `up` comes this way."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def facts(self, model: str) -> ModelFacts | None:
        from inkmill.pipeline.checkpoint import SANDBOX
        from inkmill.pipeline.diffusion.config import Extras
        from inkmill.pipeline.diffusion.model import PictureModel

        found = self._declared.get(model)
        if found is None:
            return None
        defaults = {}
        if isinstance(found, PictureModel):
            defaults = Extras.read(found.architecture.checkpoint).defaults.model_dump(exclude_unset=True)
            if found.source == SANDBOX:
                defaults["true_cfg_scale"] = 2.0  # Its file came with the package, and said so in format 1.
        return ModelFacts(found.family, found.input_type.model_fields.keys(), defaults)

    def lora_defaults(self, name: str) -> Mapping[str, Any]:
        from inkmill.api.loras import open_loras

        if self._settings.loras:
            with suppress(ValueError, TypeError):  # The job will be refused for such a file, as it was.
                return dict(json.loads(open_loras(self._settings).defaults(name) or "{}"))
        return {}

    def has_clear_pixels(self, picture: bytes) -> bool:
        from inkmill.pipeline.errors import InputError
        from inkmill.pipeline.pictures.read import reread_picture

        try:
            return any(reread_picture(picture, "A mask").getchannel("A").histogram()[:128])
        except InputError:  # The worker will say what is wrong with it.
            return False

    @cached_property
    def _declared(self) -> Mapping[str, "Model"]:
        from inkmill.cli import wiring

        return wiring.open_models(self._settings)
