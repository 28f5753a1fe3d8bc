"""A folder as the store. The API signs its links, and serves them."""

import errno
import io
import os
import secrets
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from inkmill.infra.errors import Unavailable
from inkmill.infra.store import LINK_ROUTE, PIECE_BYTES, NameTaken, StoreAway, Stored, layout
from inkmill.infra.store.links import LinkSigner

_COPIED_BYTES = 4 << 20
_RESERVED_SHARE = 0.1
_MOST_RESERVED_BYTES = 2 * 10**9


class FolderStore:
    """After `bind`, it checks its marker file, because an unmounted folder looks like an empty one."""

    def __init__(self, root: Path, signer: LinkSigner, public_url: str | None) -> None:
        self.root = root
        self._signer = signer
        self._public_url = public_url
        self._installation_id: str | None = None

    def bind(self, installation_id: str) -> None:
        self._installation_id = installation_id

    def refresh(self) -> None:
        pass

    def put(self, key: str, data: bytes, content_type: str) -> None:
        self.put_stream(key, io.BytesIO(data))

    def put_stream(self, key: str, source: BinaryIO) -> None:
        path = self.root / key
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        with _outages():
            if key != layout.MARKER:
                self._require_marker()
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    shutil.copyfileobj(source, file, _COPIED_BYTES)
                    file.flush()
                    os.fsync(file.fileno())  # Redis is about to say that it exists.
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            if key != layout.MARKER:
                self._require_marker()

    def abort_streams(self, folder: str, is_unwanted: Callable[[str], bool]) -> None:
        pass  # What they leave in a folder is a file.

    def get(self, key: str) -> bytes | None:
        with _outages():
            with suppress(FileNotFoundError):
                return (self.root / key).read_bytes()
            if key != layout.MARKER:
                self._require_marker()
        return None

    def get_start(self, key: str, count: int) -> bytes | None:
        with _outages():
            with suppress(FileNotFoundError), (self.root / key).open("rb") as file:
                return file.read(count)
            self._require_marker()
        return None

    def pieces(self, key: str) -> Generator[bytes, None, None]:
        with _outages():
            try:
                with (self.root / key).open("rb") as file:
                    while piece := file.read(PIECE_BYTES):
                        yield piece
            except FileNotFoundError:
                self._require_marker()

    def exists(self, key: str) -> bool:
        with _outages():
            return (self.root / key).is_file()

    def check_room(self, size: int) -> None:
        with _outages():
            disk = shutil.disk_usage(self.root)
        if disk.free - size < min(disk.total * _RESERVED_SHARE, _MOST_RESERVED_BYTES):
            message = "The server's disk is nearly full, so it takes no more files. Jobs without files go on."
            raise Unavailable(message, code="store_full", cause=f"{self.root} has {disk.free:,} bytes free.")

    def check_name(self, key: str) -> None:
        path = self.root / key
        with _outages():
            if path.is_dir() or any(parent.is_file() for parent in path.parents):
                raise NameTaken

    def move(self, source: str, target: str) -> bool:
        with _outages():
            self._require_marker()
            try:
                (self.root / target).parent.mkdir(parents=True, exist_ok=True)
                (self.root / source).replace(self.root / target)
            except FileNotFoundError:
                if (self.root / source).exists():  # A deletion has just removed the target's empty folder.
                    raise
                return False
            except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
                raise NameTaken from error
        return True

    def delete(self, keys: Sequence[str]) -> None:
        refusal = None
        with _outages():
            self._require_marker()
            for key in keys:
                try:
                    (self.root / key).unlink(missing_ok=True)
                except OSError as error:
                    refusal = error
                self._remove_empty_folders(key)
            if refusal:
                raise refusal

    def scan(self, folder: str, after: str = "") -> Iterator[Stored]:
        with _outages():
            for parent, _, names in os.walk(self.root / folder):
                prefix = Path(parent).relative_to(self.root).as_posix()
                for name in names:  # A Path for each file would take most of the time.
                    if (key := f"{prefix}/{name}".removeprefix("./")) > after:
                        with suppress(FileNotFoundError):
                            facts = os.stat(f"{parent}/{name}")  # noqa: PTH116
                            yield Stored(key, facts.st_mtime, facts.st_size)

    def full_key(self, key: str) -> str:
        return key

    def link(self, key: str, api_url: str) -> str:
        return f"{self._public_url or api_url}{LINK_ROUTE}{quote(key)}?{self._signer.query(key)}"

    def _remove_empty_folders(self, key: str) -> None:
        """The store's own top folders stay, since another process may be about to write in one."""
        with suppress(OSError):  # It still holds something.
            for folder in Path(key).parents[:-2]:
                (self.root / folder).rmdir()

    def _require_marker(self) -> None:
        if self._installation_id and layout.id_in_marker(self.get(layout.MARKER)) != self._installation_id:
            cause = f"{self.root} does not hold this installation's {layout.MARKER}. Is it still mounted?"
            raise StoreAway(cause, lasting=False)


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        lasting = error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
        raise StoreAway(str(error), lasting=lasting) from error
