"""Where the moderation service is. An API names it in Redis, so that workers need no setting of their own."""

from typing import Self

from pydantic import Field

from inkmill.infra.queue.job import Record
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings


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

    async def publish(self, database: Database) -> None:
        await database.share("moderation", self.model_dump_json())
