"""Where images live: S3, or a folder. Every call blocks, and raises Unavailable when the store is away."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from inkmill.infra.errors import Misconfigured, Unavailable
from inkmill.infra.settings import Settings
from inkmill.infra.store.links import LinkSigner

LINK_ROUTE = "/v1/files/"  # where the API serves the links that it signs itself
PIECE_BYTES = 128 * 1024
REVALIDATE = "private, no-cache"  # A browser must ask again, or it would show a picture that was erased.


@dataclass(frozen=True)
class Stored:
    key: str
    modified: float
    size: int


class Store(Protocol):
    def put(self, key: str, data: bytes, content_type: str) -> None: ...

    def put_stream(self, key: str, source: BinaryIO) -> None:
        """Store a file that is too large to hold. If reading it fails, nothing is stored."""

    def abort_streams(self, folder: str, is_unwanted: Callable[[str], bool]) -> None:
        """Drop, by its key, what an unfinished `put_stream` holds where `scan` does not show it."""

    def get(self, key: str) -> bytes | None: ...

    def get_start(self, key: str, count: int) -> bytes | None:
        """At most the first `count` bytes."""

    def pieces(self, key: str) -> Generator[bytes, None, None]:
        """The file, at most PIECE_BYTES at a time. Nothing if it is missing."""

    def exists(self, key: str) -> bool: ...

    def delete(self, keys: Sequence[str]) -> None:
        """Keys that are not there are no error. One that is refused raises after the rest have gone."""

    def check_room(self, size: int) -> None:
        """Raise Unavailable if a caller's file would take from the room that outputs and Redis need."""

    def check_name(self, key: str) -> None:
        """Raise NameTaken if no file can have this key."""

    def move(self, source: str, target: str) -> bool:
        """Replace `target` in one step. False if there is no `source`. Raises NameTaken."""

    def bind(self, installation_id: str) -> None:
        """From now on, raise StoreAway whenever the store is seen to lack this installation's marker."""

    def refresh(self) -> None:
        """Learn what `link` needs to know. Call it at the start, and every few seconds."""

    def scan(self, folder: str, after: str = "") -> Iterator[Stored]:
        """Everything under `folder`, which ends in a slash, whose key sorts later than `after`."""

    def full_key(self, key: str) -> str:
        """The key as seen from outside: within the bucket, or the folder."""

    def link(self, key: str, api_url: str) -> str:
        """A signed URL that expires. It does no I/O."""


class StoreAway(Unavailable):
    """The store cannot be used. With `lasting`, it answered and refused, so waiting may not help."""

    def __init__(self, cause: str, *, lasting: bool) -> None:
        message = "The image store is not answering. Try again shortly."
        super().__init__(message, code="store_unavailable", cause=cause)
        self.lasting = lasting


class NameTaken(Exception):
    """A folder cannot hold a file and a folder of the same name."""


def open_store(settings: Settings, link_secret: str = "") -> Store:
    """`link_secret` signs the links that the API serves, so only the API needs one."""
    place = settings.store or str(settings.data / "store")
    signer = LinkSigner(link_secret, settings.url_seconds)
    if place.lower().startswith("s3://"):
        from inkmill.infra.store.s3 import S3Store

        bucket, _, prefix = place[len("s3://") :].partition("/")
        return S3Store(bucket, prefix, signer, settings.url_seconds, settings.store_public_url)
    if "://" in place:
        raise Misconfigured(
            "--store must be a folder or s3://BUCKET/PREFIX. An S3 server's address goes in AWS_ENDPOINT_URL."
        )
    from inkmill.infra.store.folder import FolderStore

    root = Path(place).expanduser().absolute()
    return FolderStore(root, signer, settings.store_public_url)
