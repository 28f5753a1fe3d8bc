"""The operator's LoRA files, in a folder or under a prefix of a bucket. No torch here."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol

_SUFFIX = ".safetensors"
_LISTING_SECONDS = 2


class Listed(NamedTuple):
    key: str
    modified: float


class Files(Protocol):
    """A folder, or the service's S3 store."""

    def scan(self, folder: str) -> Iterator[Listed]: ...

    def get(self, key: str) -> bytes | None: ...

    def get_start(self, key: str, count: int) -> bytes | None: ...


class _Listing(NamedTuple):
    made_at: float
    files: Mapping[str, float]
    peft_configs: Mapping[str, str]  # the key of each LoRA's adapter_config.json
    versions: Mapping[str, float]


class StoredLoras:
    """A name is a file's path within the store, less its suffix. Only a listed file is ever read."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._latest: _Listing | None = None

    def versions(self) -> Mapping[str, float]:
        return self._listing().versions

    def read(self, name: str) -> bytes | None:
        return self._get(name + _SUFFIX)

    def read_start(self, name: str, count: int) -> bytes:
        if name not in self.versions():
            return b""
        return self._files.get_start(name + _SUFFIX, count) or b""

    def defaults(self, name: str) -> bytes | None:
        return self._get(f"{name}.json")

    def peft_config(self, name: str) -> bytes | None:
        return self._get(self._listing().peft_configs.get(name, ""))

    def _get(self, key: str) -> bytes | None:
        return self._files.get(key) if key in self._listing().files else None

    def _listing(self) -> _Listing:
        if self._latest is None or time.monotonic() - self._latest.made_at > _LISTING_SECONDS:
            self._latest = self._list()
        return self._latest

    def _list(self) -> _Listing:
        files = {file.key: file.modified for file in self._files.scan("")}
        paths = [PurePosixPath(key) for key in files if key.endswith(_SUFFIX)]
        # macOS leaves a ._NAME beside each file that it copies.
        paths = [path for path in paths if not path.name.startswith("._")]
        neighbours = Counter(path.parent for path in paths)
        peft_configs = {}
        versions = {}
        for path in paths:
            name = str(path).removesuffix(_SUFFIX)
            if path.stem == "adapter_model" or neighbours[path.parent] == 1:
                peft_configs[name] = str(path.with_name("adapter_config.json"))
            keys = (name + _SUFFIX, f"{name}.json", peft_configs.get(name, ""))
            versions[name] = sum(files.get(key, 0) for key in keys)
        return _Listing(time.monotonic(), files, peft_configs, versions)


class LinkedFolder:
    """A folder whose links are followed, since people link in the adapters of their other tools."""

    def __init__(self, root: str | Path) -> None:
        self._root = Path(root).expanduser().absolute()

    def scan(self, folder: str) -> Iterator[Listed]:
        return self._walk(self._root / folder, above=frozenset())

    def get(self, key: str) -> bytes | None:
        return self.get_start(key, -1)

    def get_start(self, key: str, count: int) -> bytes | None:
        try:
            with (self._root / key).open("rb") as file:
                return file.read(count)
        except FileNotFoundError:
            return None

    def _walk(self, folder: Path, above: frozenset[str]) -> Iterator[Listed]:
        real = os.path.realpath(folder)
        if any(Path(passed).is_relative_to(real) for passed in above):  # a link that leads back up
            return
        with suppress(OSError):
            for path in sorted(folder.iterdir()):
                with suppress(OSError):  # a link to itself, or to nothing
                    if path.is_dir():
                        yield from self._walk(path, above | {real})
                    else:
                        yield Listed(path.relative_to(self._root).as_posix(), path.stat().st_mtime)
