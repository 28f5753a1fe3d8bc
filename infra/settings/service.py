"""The settings of Redis, the store and the processes that use them."""

from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import (
    AfterValidator,
    AliasChoices,
    Field,
    NonNegativeFloat,
    PositiveFloat,
)

from inkmill.infra.settings.section import DAY_SECONDS, BearerKey, Port, Secret, Section, WebAddress


class RedisSection(Section):
    """Redis"""

    data: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=lambda: platformdirs.user_data_path("inkmill")
    )
    """Where `up` keeps Redis's files and the images. Default: the user's data folder."""
    redis_url: Secret | None = Field(None, validation_alias=AliasChoices("inkmill_redis_url", "redis_url"))
    """A redis://, rediss://, unix:// or redis+sentinel://HOST:PORT[,HOST:PORT]/NAME[/DB] URL; plain REDIS_URL works too. Default: the one that `up` embeds."""  # noqa: E501
    redis_replicas: Annotated[int, Field(ge=0)] | None = None
    """How many of Redis's replicas must have a change before it counts. Default: one, if it has any."""
    accept_redis_loss: bool = False
    """Start on a Redis that has neither an append-only file nor a replica, and so can lose accepted jobs."""


class StoreSection(Section):
    """Store"""

    store: str | None = None
    """A folder, or s3://BUCKET/PREFIX with the usual AWS_* variables. Default: a folder in --data."""
    store_public_url: WebAddress | None = None
    """Where clients reach the store (for a folder, the API), if not where this process does."""
    cdn_url: WebAddress | None = None
    """A base for plain, unsigned links, to which each output's `key` is added."""
    url_seconds: Annotated[int, Field(ge=1, le=7 * DAY_SECONDS)] = 3600
    """How long a signed link lasts."""
    adopt_store: bool = False
    """Pair this store with this Redis although they do not know each other. It works once."""


class ModerationSection(Section):
    """Moderation"""

    moderation_url: WebAddress | None = None
    """The whole URL of a service in OpenAI's moderations format, which checks each input and output."""
    moderation_api_key: BearerKey | None = None
    """The bearer key for that service."""
    moderation_model: str | None = None
    """The `model` to ask it for. Default: the service's own."""
    moderation_patience_seconds: PositiveFloat = 30
    """How long a worker waits for one answer from that service, before it asks again."""
    no_moderation: bool = False
    """End the moderation that an API has set up for this installation."""


class SigningSection(Section):
    """Signing"""

    signing_certificate: Path | None = None
    """A PEM file of your certificate and then its chain, with which a worker signs outputs with C2PA."""
    signing_key: Path | None = None
    """The PEM file of that certificate's private key."""
    signing_timestamp_url: WebAddress | None = None
    """An RFC 3161 service, so that signatures outlast the certificate. Without it, no host is contacted."""


class WorkerSection(Section):
    """Worker"""

    grace_seconds: NonNegativeFloat = 10
    """How long a worker may go on after SIGTERM."""
    hang_seconds: PositiveFloat = 60
    """A device operation is hung once it has taken this long, and 20 times its prediction."""
    switch_wait_seconds: NonNegativeFloat = 30
    """With --models, for how long the jobs of a model that is in place may pass another model's."""
    store_patience_seconds: PositiveFloat = 3600
    """How long a worker holds a job for a store that is away, before it fails the job."""
    health_port: Port | None = None
    """A port, on every interface, for the worker's /healthz and /readyz."""


class UpSection(Section):
    """One machine"""

    workers: Annotated[int, Field(ge=0)] = 1
    """How many workers `up` runs."""


class ProcessSection(Section):
    """Every process"""

    lease_seconds: Annotated[float, Field(ge=1)] = 8
    """How long a silent worker keeps its jobs. Give every process the same value."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """debug, info, warning or error. Only debug shows tracebacks, which may quote a request."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """json, text, or auto: text on a terminal and JSON elsewhere."""
