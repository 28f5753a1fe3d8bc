"""Checks of a store, for `/readyz` and `inkmill doctor`. Each blocks, and leaves nothing behind."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from inkmill.infra.errors import Misconfigured
from inkmill.infra.store import Store, StoreAway, layout

_CONTENT = b'{"purpose": "a test of the store"}'.ljust(16_384)  # too large to fit in a full disk's slack


def check_writing(store: Store) -> None:
    """Raise StoreAway unless the store takes a file."""
    with _test_file(store):
        pass


def check_rights(store: Store) -> None:
    """Raise StoreAway unless a file can be put, got, listed and deleted."""
    store.refresh()
    with _test_file(store) as key:
        if store.get(key) != _CONTENT:
            raise StoreAway("A file did not read back as it was written.", lasting=True)
        if key not in [file.key for file in store.scan(layout.PROBES)]:
            raise StoreAway("A file that was written is not listed.", lasting=True)
        store.delete([key])


def check_link(store: Store, api_url: str) -> None:
    """Raise Misconfigured unless a signed link downloads. A folder's links need an API at `api_url`."""
    store.refresh()
    with _test_file(store) as key:
        link = httpx.URL(store.link(key, api_url))
        place = f"{link.scheme}://{link.netloc.decode()}"
        try:
            answer = httpx.get(link, timeout=10)
        except httpx.HTTPError as error:
            raise Misconfigured(f"A signed link to {place} could not be fetched: {error}") from None
    if answer.content != _CONTENT:
        raise Misconfigured(
            f"A signed link to {place} was answered with HTTP {answer.status_code}, and not with its file. "
            "Check --store-public-url, the region and this machine's clock."
        )


@contextmanager
def _test_file(store: Store) -> Iterator[str]:
    key = layout.probe_key(secrets.token_hex(8))
    store.put(key, _CONTENT, "application/json")
    try:
        yield key
    finally:
        with suppress(StoreAway):  # The sweep finds it.
            store.delete([key])
