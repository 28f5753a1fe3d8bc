"""A folder as the store. The API signs its links, and serves them."""

import errno
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from inkmill.infra.links import LinkSigner
from inkmill.infra.store import StoreAway, Stored

ROUTE = "/v1/files/"


class FolderStore:
    def __init__(self, root: Path, secret: str, url_seconds: int, public_url: str | None) -> None:
        self.root = root
        self._signer = LinkSigner(secret, url_seconds)
        self._public_url = public_url

    def put(self, key: str, data: bytes, content_type: str) -> None:
        path = self.root / key
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        with _outages():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())  # Redis is about to say that it exists
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def get(self, key: str) -> bytes | None:
        with _outages(), suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    def delete(self, keys: Sequence[str]) -> None:
        with _outages():
            for key in keys:
                (self.root / key).unlink(missing_ok=True)
        for folder in {(self.root / key).parent for key in keys}:
            with suppress(OSError):  # it still holds something
                folder.rmdir()

    def scan(self, folder: str) -> Iterator[Stored]:
        with _outages():
            for parent, _, names in os.walk(self.root / folder):
                for path in (Path(parent, name) for name in names):
                    with suppress(FileNotFoundError):
                        yield Stored(path.relative_to(self.root).as_posix(), path.stat().st_mtime)

    def full_key(self, key: str) -> str:
        return key

    def link(self, key: str, api_url: str) -> str:
        return f"{self._public_url or api_url}{ROUTE}{key}?{self._signer.query(key)}"

    def honours(self, key: str, expires: str, signature: str) -> bool:
        return self._signer.honours(key, expires, signature)


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        lasting = error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
        raise StoreAway(str(error), lasting=lasting) from error
