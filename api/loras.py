"""Opens the operator's LoRA files and those that keys have uploaded, for an API and for a worker alike."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import cast

from inkmill.infra.accounts.loras import KeptLora, kept_loras
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.infra.store import Store, StoreAway, open_store
from inkmill.pipeline.lora.store import Files, LinkedFolder, StoredLoras

_WHOLE_NAME = re.compile(r"private/(\w+)/([^/]+)")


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


class ServedLoras:
    """All that jobs may ask for. An upload is `private/OWNER/NAME`, and has no files beside it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._offered = open_loras(settings) if settings.loras else None

    def versions(self) -> Mapping[str, float]:
        return _Versions(self, self._offered.versions() if self._offered else {})

    def read(self, name: str) -> bytes | None:
        if upload := self.upload(name):
            return self._store.get(upload.key)
        return self._offered.read(name) if self._offered else None

    def read_start(self, name: str, count: int) -> bytes:
        if upload := self.upload(name):
            return self._store.get_start(upload.key, count) or b""
        return self._offered.read_start(name, count) if self._offered else b""

    def defaults(self, name: str) -> bytes | None:
        return self._offered.defaults(name) if self._offered and not self.upload(name) else None

    def peft_config(self, name: str) -> bytes | None:
        return self._offered.peft_config(name) if self._offered and not self.upload(name) else None

    def upload(self, whole_name: str) -> KeptLora | None:
        if not (parts := _WHOLE_NAME.fullmatch(whole_name)):
            return None
        owner, name = parts.groups()
        return kept_loras(self._store, owner, name).get(name)

    @cached_property
    def _store(self) -> Store:
        return open_store(self._settings)


class _Versions(Mapping[str, float]):
    """It lists only the operator's files. An upload is looked up by name, so it counts as soon as it ends."""

    def __init__(self, loras: ServedLoras, offered: Mapping[str, float]) -> None:
        self._loras = loras
        self._offered = offered

    def __getitem__(self, name: str) -> float:
        upload = self._loras.upload(name)
        return upload.version if upload else self._offered[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._offered)

    def __len__(self) -> int:
        return len(self._offered)
