"""One range of addresses, under which a device's memory is mapped and unmapped a page at a time."""

import mmap
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

_RANGE_BYTES = 2**39  # Addresses cost nothing.
_MAP_NORESERVE = 0x4000


class Pages(Protocol):
    page_bytes: int

    def view(self, offset: int, count: int) -> Tensor:
        """So many bytes, which must be mapped now. The tensor is good again whenever they are."""

    def map(self, page: int) -> None: ...

    def unmap(self, page: int) -> None: ...

    def trim(self) -> None:
        """Give back the memory that was unmapped, and has not been mapped elsewhere."""


class HostPages:
    """The system maps a page when it is written, and one that was unmapped reads as zeros."""

    page_bytes = 2**16

    def __init__(self) -> None:
        self._range = mmap.mmap(-1, _RANGE_BYTES, mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def view(self, offset: int, count: int) -> Tensor:
        return torch.frombuffer(self._range, dtype=torch.uint8, count=count, offset=offset)

    def map(self, page: int) -> None:
        return

    def unmap(self, page: int) -> None:
        self._range.madvise(mmap.MADV_DONTNEED, page * self.page_bytes, self.page_bytes)

    def trim(self) -> None:
        return


class GpuPages:
    """CUDA's virtual memory. A page is large, so that the driver's calls take far less time than its copy."""

    page_bytes = 2**27

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        torch.cuda.synchronize(device)  # makes torch's context this thread's
        self._driver = driver
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for each in (self._kind, self._access):
            each.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            each.location.id = device.index
        self._start = int(self._call("cuMemAddressReserve", _RANGE_BYTES, 0, 0, 0))
        self._mapped: dict[int, Any] = {}
        self._spare: list[Any] = []

    def view(self, offset: int, count: int) -> Tensor:
        array = {"shape": (count,), "typestr": "|u1", "data": (self._start + offset, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array))

    def map(self, page: int) -> None:
        size = self.page_bytes
        memory = self._spare.pop() if self._spare else self._call("cuMemCreate", size, self._kind, 0)
        self._call("cuMemMap", self._start + page * size, size, 0, memory, 0)
        self._call("cuMemSetAccess", self._start + page * size, size, [self._access], 1)
        self._mapped[page] = memory

    def unmap(self, page: int) -> None:
        self._call("cuMemUnmap", self._start + page * self.page_bytes, self.page_bytes)
        self._spare.append(self._mapped.pop(page))

    def trim(self) -> None:
        while self._spare:
            self._call("cuMemRelease", self._spare.pop())

    def _call(self, function: str, *arguments: object) -> Any:
        status, *values = getattr(self._driver, function)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise torch.OutOfMemoryError("The GPU has no room for a page of weights.")
        if int(status):
            raise RuntimeError(f"CUDA error in {function}: {status!r}")
        return values[0] if values else None
