"""Keeps costly results on the device across jobs, and drops the least recently used."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar, cast


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Kept = TypeVar("Kept", bound=Sized)
_MAX_ENTRIES = 1024  # A prompt alone is small, and few come twice.


class Cache:
    """A least-recently-used cache whose budget is in bytes."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._entries: OrderedDict[Hashable, tuple[Sized, int]] = OrderedDict()
        self._room_bytes = budget_bytes
        self.nbytes = 0
        self.hits = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        return cast(Kept, self.find(key)) if key in self else self.keep(key, make())

    def find(self, key: Hashable) -> Any:
        """The value of a key that the cache has."""
        self.hits += 1
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def keep(self, key: Hashable, value: Kept) -> Kept:
        """Add the value of a new key, unless it alone would overfill the cache."""
        size = value.nbytes
        if size <= self._room_bytes:
            self._entries[key] = (value, size)
            self.nbytes += size
            self._trim()
        return value

    def limit(self, free_bytes: int) -> None:
        """Keep within what running jobs leave free, as well as within the budget."""
        self._room_bytes = max(0, min(self._budget_bytes, free_bytes))
        self._trim()

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0

    def _trim(self) -> None:
        while self.nbytes > self._room_bytes or len(self._entries) > _MAX_ENTRIES:
            _, (_, size) = self._entries.popitem(last=False)
            self.nbytes -= size
