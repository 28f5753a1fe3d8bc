"""Every setting, declared once. `redis_url` here is `--redis-url` and `INKMILL_REDIS_URL`."""

from typing import Self

from pydantic import SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from inkmill.infra.settings.api import ApiSection, LimitSection, ScalingSection
from inkmill.infra.settings.model import EngineSection, ModelSection
from inkmill.infra.settings.section import ENV_PREFIX
from inkmill.infra.settings.service import (
    ModerationSection,
    ProcessSection,
    RedisSection,
    SigningSection,
    StoreSection,
    UpSection,
    WorkerSection,
)
from inkmill.infra.settings.upstream import UpstreamSection


class Settings(
    BaseSettings,
    ModelSection,
    RedisSection,
    StoreSection,
    ApiSection,
    LimitSection,
    ModerationSection,
    SigningSection,
    ScalingSection,
    EngineSection,
    UpstreamSection,
    WorkerSection,
    UpSection,
    ProcessSection,
):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, protected_namespaces=(), extra="forbid"
    )

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if bool(self.signing_certificate) != bool(self.signing_key):
            raise ValueError("--signing-certificate and --signing-key go together. Give both")
        if self.no_auth and self.api_key:
            raise ValueError("--no-auth and --api-key contradict each other. Give one")
        if self.no_moderation and self.moderation_url:
            raise ValueError("--no-moderation and --moderation-url contradict each other. Give one")
        for name in (
            "model",
            "family",
            "model_name",
            "revision",
            "transformer",
            "text_encoder",
            "vae",
            "upstream",
        ):
            if self.models and getattr(self, name):
                raise ValueError(
                    f"--{name.replace('_', '-')} is for one model, so it cannot go with --models"
                )
        if self.models and self.gpus > 1:
            raise ValueError("--models share one device, so they cannot go with --gpus")
        return self

    @property
    def beat_seconds(self) -> float:
        """How often leases are renewed and reaped."""
        return min(1, self.lease_seconds / 8)

    def as_environment(self) -> dict[str, str]:
        """These settings for a child process. A command line would show the secrets to other users."""
        values = {name: getattr(self, name) for name in self.model_fields_set}
        return {
            ENV_PREFIX + name.upper(): value.get_secret_value()
            if isinstance(value, SecretStr)
            else str(value)
            for name, value in values.items()
            if value is not None
        }
