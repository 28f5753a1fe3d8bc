"""What the sections of the settings share: their base class and the types of their values."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    SecretStr,
)

DAY_SECONDS = 86_400
ENV_PREFIX = "INKMILL_"
LIST = "list"  # Marks a comma-separated setting, whose flag may be repeated.


def _web_address(url: str) -> str:
    parts = urlsplit(url)
    try:
        reachable = parts.hostname and parts.port != 0
    except ValueError:  # the port is no number
        reachable = False
    if parts.scheme not in ("http", "https") or not reachable or parts.query or parts.fragment:
        raise ValueError("should be an http:// or https:// address")
    return url.rstrip("/")


def comma_separated(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (part.strip() for part in text.split(","))))


def _trimmed(secret: SecretStr) -> SecretStr:
    """Secrets mounted from files tend to end in a newline."""
    if not (value := secret.get_secret_value().strip()):
        raise ValueError("should not be blank")
    return SecretStr(value)


def _fits_a_header(secret: SecretStr) -> SecretStr:
    if not ((value := secret.get_secret_value()).isascii() and value.isprintable()):
        raise ValueError("should be printable ASCII")
    return secret


WebAddress = Annotated[str, AfterValidator(_web_address)]
Secret = Annotated[SecretStr, AfterValidator(_trimmed)]
BearerKey = Annotated[Secret, AfterValidator(_fits_a_header)]
Port = Annotated[int, Field(ge=1, le=65535)]


class Section(BaseModel, use_attribute_docstrings=True, allow_inf_nan=False):
    """A heading in `--help`. Each field's docstring is its help."""
