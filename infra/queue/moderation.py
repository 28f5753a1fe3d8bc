"""Where the moderation service is. An API names it in Redis, so that workers need no setting of their own."""

from typing import Self

from pydantic import Field

from inkmill.infra.queue.job import Record
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings

_ENDED = ""


class ModerationService(Record):
    url: str
    api_key: str | None = Field(None, repr=False)
    model: str | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self | None:
        if settings.moderation_url is None:
            return None
        key = settings.moderation_api_key
        return cls(
            url=settings.moderation_url,
            api_key=key.get_secret_value() if key else None,
            model=settings.moderation_model,
        )

    @classmethod
    async def published(cls, database: Database) -> Self | None:
        stored = await database.shared("moderation")
        return cls.model_validate_json(stored) if stored else None


async def publish_moderation(database: Database, settings: Settings) -> None:
    """An API that says nothing of moderation leaves the installation's as it is."""
    if service := ModerationService.from_settings(settings):
        await database.share("moderation", service.model_dump_json())
    elif settings.no_moderation:
        await database.share("moderation", _ENDED)


async def restore_moderation(database: Database, settings: Settings) -> None:
    """A Redis that was restored from a backup may not know of it."""
    if service := ModerationService.from_settings(settings):
        await database.lasting("moderation", service.model_dump_json())


async def moderation_was_ended(database: Database) -> bool:
    return await database.shared("moderation") == _ENDED
