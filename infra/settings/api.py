"""The settings of the API: where it listens, what it accepts, and how it scales the fleet."""

import base64
import binascii
import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
)

from inkmill.infra.settings.section import DAY_SECONDS, LIST, Port, Secret, Section, comma_separated


def _webhook_secret(secret: SecretStr) -> SecretStr:
    prefix, _, encoded = secret.get_secret_value().partition("_")
    try:
        key = base64.b64decode(encoded.rstrip("=") + "=" * (-len(encoded.rstrip("=")) % 4), validate=True)
    except binascii.Error:
        key = b""
    if prefix != "whsec" or not key:
        raise ValueError("should be whsec_ and then base64, as from `openssl rand -base64 24`")
    return secret


def _origins(text: str) -> str:
    """Spelt as browsers send them: in lower case, with no path and no default port."""
    origins = [origin.lower().rstrip("/") for origin in comma_separated(text)]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+", origin) for origin in origins):
        raise ValueError("should list origins such as https://shop.example, with no path, or be *")
    return ",".join(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins)


class ApiSection(Section):
    """API"""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key to exist, or --no-auth."""
    port: Port = Field(8000, validation_alias=AliasChoices("inkmill_port", "port"))
    """The port to listen on; plain PORT works too."""
    api_key: Secret | None = None
    """One fixed key, with operator rights."""
    no_auth: bool = False
    """Let anyone who can reach the API act as the operator."""
    cors_origins: Annotated[str, LIST, AfterValidator(_origins)] = ""
    """Comma-separated web sites whose pages may call the API, such as https://shop.example, or `*`."""
    allow_private_hosts: Annotated[str, LIST] = ""
    """Comma-separated hosts or networks that webhooks and image URLs may reach although private."""
    fetch_seconds: PositiveFloat = 30
    """How long the download of one image URL may take."""
    webhook_secret: Annotated[Secret, AfterValidator(_webhook_secret)] | None = None
    """The whsec_ secret that signs the operator's webhooks. Default: made once, and kept in Redis."""
    webhook_timeout_seconds: PositiveFloat = 10
    """How long a receiver has to answer."""
    webhook_retry_seconds: NonNegativeFloat = DAY_SECONDS
    """How long after a job's end its webhook is still retried."""
    job_retention_seconds: PositiveFloat = 7 * DAY_SECONDS
    """How long an ended job and its inputs are kept."""
    image_retention_seconds: PositiveFloat | Literal["forever"] = 7 * DAY_SECONDS
    """How long its outputs are kept, or `forever`."""
    sweep_seconds: PositiveFloat = 3600
    """How often the store is searched for orphaned files, and how old one must be to go."""


class LimitSection(Section):
    """Limits"""

    max_body_bytes: PositiveInt = 100_000_000
    """The size of a request's body."""
    max_metadata_bytes: PositiveInt = 16_384
    """The size of `metadata`, as compact JSON."""
    max_images: Annotated[int, Field(ge=0, le=10)] = 4
    """Reference images in a job, up to 10."""
    max_image_bytes: PositiveInt = 30_000_000
    """The size of one reference image."""
    max_image_pixels: PositiveInt = 64_000_000
    """The pixels in one reference image."""
    max_side: Annotated[int, Field(ge=32)] = 4096
    """The width or height of an output."""
    max_output_pixels: Annotated[int, Field(ge=32 * 32)] = 4_500_000
    """The pixels in one output."""
    max_prompt_characters: PositiveInt = 16_000
    """The length of a prompt."""
    max_n: PositiveInt = 10
    """Outputs in a job."""
    max_steps: PositiveInt = 200
    """Steps for one output."""
    max_queued: PositiveInt = 250_000
    """Jobs waiting for one model."""
    max_attempts: PositiveInt = 3
    """Worker crashes and upstream faults that a job may be in before it fails."""


class ScalingSection(Section):
    """Autoscaling"""

    target_utilization: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The share of their time that a small fleet's workers should be busy. A large one runs fuller."""
    target_wait_seconds: PositiveFloat = 15
    """How soon the jobs that are waiting should be cleared."""
    arrival_window_seconds: PositiveFloat = 60
    """The time over which the rate of arriving work is averaged."""
