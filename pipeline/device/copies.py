"""The one copy of each page of weights that may leave its device: in pinned memory, or else on disk."""

import re
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import torch
from platformdirs import user_cache_path
from torch import Tensor

from inkmill.pipeline.device.pinned import pinned_bytes
from inkmill.pipeline.errors import SetupError

_SPARED_BYTES = 8 * 2**30  # of the host's memory, for everything else
_THREADS = 8  # Pinning is slow, because every page of the system's is touched.


class Copies:
    """Weights never change, so a page is saved once, and then leaves for nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned: dict[int, Tensor] = {}
        self._on_disk: set[int] = set()

    def __contains__(self, page: int) -> bool:
        return page in self._pinned or page in self._on_disk

    def save(self, pages: Mapping[int, Tensor]) -> None:
        """Raises SetupError if the disk is full too."""
        if not pages:
            return
        size = len(next(iter(pages.values())))
        count = 0 if self._device.type == "cpu" else max(0, _free_host_bytes() - _SPARED_BYTES) // size
        numbers = list(pages)
        with ThreadPoolExecutor(_THREADS) as pool:
            rooms = pool.map(partial(self._pin, size), numbers[:count])
            for page, room in zip(numbers, rooms, strict=False):
                self._pinned[page] = room.copy_(pages[page])
        try:
            for page in numbers[count:]:
                self._file.seek(page * size)
                self._file.write(pages[page].cpu().numpy().data)
                self._file.flush()
                self._on_disk.add(page)
        except OSError as error:
            raise SetupError(
                f"The weights of models that take turns fit neither in host memory nor in "
                f"{user_cache_path('inkmill')}: {error.strerror}."
            ) from None

    def restore(self, page: int, target: Tensor) -> None:
        """From pinned memory, it only queues the copy."""
        if page in self._pinned:
            target.copy_(self._pinned[page], non_blocking=True)
            return
        self._file.seek(page * len(target))
        target.copy_(torch.frombuffer(bytearray(self._file.read(len(target))), dtype=torch.uint8))

    def drop(self, page: int) -> None:
        self._pinned.pop(page, None)

    def _pin(self, size: int, _page: int) -> Tensor:
        with torch.cuda.device(self._device):
            return pinned_bytes(size, self._device)

    @cached_property
    def _file(self) -> IO[bytes]:
        """It has no name, so even a worker that is killed leaves nothing behind."""
        return tempfile.TemporaryFile(dir=user_cache_path("inkmill", ensure_exists=True))


def _free_host_bytes() -> int:
    """A container sees the whole machine's memory, so its own limit counts too."""
    free = _kibibytes("/proc/meminfo", "MemAvailable") * 1024
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - _kibibytes("/proc/self/status", "VmRSS") * 1024)
    return free


def _kibibytes(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(file).read_text())[0])
