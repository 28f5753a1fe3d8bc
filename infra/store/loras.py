"""The operator's LoRA files, in a folder or under a prefix of a bucket."""

import time
from collections.abc import Mapping
from pathlib import Path

from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.infra.store import Store, open_store

_SUFFIX = ".safetensors"
_LISTING_SECONDS = 2


class StoredLoras:
    """A name is a file's path within the store, less its suffix. Only a listed name is ever read."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._listing: tuple[float, Mapping[str, float]] | None = None

    def versions(self) -> Mapping[str, float]:
        if self._listing is None or time.monotonic() - self._listing[0] > _LISTING_SECONDS:
            files = (file for file in self._store.scan("") if file.key.endswith(_SUFFIX))
            self._listing = (
                time.monotonic(),
                {file.key.removesuffix(_SUFFIX): file.modified for file in files},
            )
        return self._listing[1]

    def read(self, name: str) -> bytes | None:
        return self._store.get(name + _SUFFIX) if name in self.versions() else None


def open_loras(settings: Settings) -> StoredLoras:
    place = settings.loras or ""
    if not place.lower().startswith("s3://") and not Path(place).expanduser().is_dir():
        raise Misconfigured(f"--loras is {place}, but should be a folder that exists, or s3://BUCKET/PREFIX.")
    return StoredLoras(open_store(settings.model_copy(update={"store": place})))
