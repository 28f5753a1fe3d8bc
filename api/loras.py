"""Opens the operator's LoRA files, for an API and for a worker alike."""

from pathlib import Path
from typing import cast

from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.infra.store import StoreAway, open_store
from inkmill.pipeline.lora.store import Files, LinkedFolder, StoredLoras


class _SharedFolder(LinkedFolder):
    """A folder may be on a network, so a failed read is an outage to wait out, and not the job's fault."""

    def get_start(self, key: str, count: int) -> bytes | None:
        try:
            return super().get_start(key, count)
        except OSError as error:
            raise StoreAway(str(error), lasting=isinstance(error, PermissionError)) from error


def open_loras(settings: Settings) -> StoredLoras:
    place = settings.loras or ""
    if place.lower().startswith("s3://"):
        return StoredLoras(cast(Files, open_store(settings.model_copy(update={"store": place}))))
    if not Path(place).expanduser().is_dir():
        raise Misconfigured(f"--loras is {place}, but should be a folder that exists, or s3://BUCKET/PREFIX.")
    return StoredLoras(_SharedFolder(place))
