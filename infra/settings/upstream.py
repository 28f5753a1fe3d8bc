"""The settings of a worker that forwards its jobs to another server."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    PositiveFloat,
    PositiveInt,
)

from inkmill.infra.settings.section import BearerKey, Section, WebAddress


def _ends_in_v1(url: str) -> str:
    if not urlsplit(url).path.endswith("/v1"):
        raise ValueError("should end in /v1, as http://localhost:8091/v1 does")
    return url


class UpstreamSection(Section):
    """Upstream"""

    upstream: Annotated[WebAddress, AfterValidator(_ends_in_v1)] | None = None
    """The OpenAI-compatible server that a forwarded family's jobs go to, ending in /v1."""
    upstream_api_key: BearerKey | None = None
    """The key for that server."""
    upstream_jobs: PositiveInt = 4
    """How many jobs one worker has there at a time."""
    upstream_timeout_seconds: PositiveFloat = 1800
    """How long it may take over one output, its own queue included."""
    upstream_max_bytes: PositiveInt = 100_000_000
    """The size of one of its replies."""
