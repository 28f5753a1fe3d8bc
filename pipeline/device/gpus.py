"""What GPUs this machine has, asked of the driver itself: importing torch takes seconds."""

import ctypes
import os
import threading
from dataclasses import dataclass

_STUB_LIBRARY = 34  # the driver's own error codes
_NO_DEVICE = 100


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]  # the newest version that it supports
    error: str | None = None  # why it does not start


def driver() -> Driver | None:
    """NVIDIA's driver, unless there is none or it has no GPU to offer."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    status = library.cuInit(0)
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    cuda = (version.value // 1000, version.value % 1000 // 10)
    if not status:
        return Driver(cuda)
    name = ctypes.c_char_p()
    library.cuGetErrorName(status, ctypes.byref(name))
    return Driver(cuda, name.value.decode() if name.value else f"error {status}")


def gpus() -> list[Gpu]:
    """In CUDA's order, and only those that CUDA_VISIBLE_DEVICES leaves."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for ordinal in range(count.value):
        device, memory, name = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
        library.cuDeviceGet(ctypes.byref(device), ordinal)
        library.cuDeviceGetName(name, len(name), device)
        library.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        found.append(Gpu(name.value.decode(), memory.value))
    return found


def wake(device: str | None) -> None:
    """Have the driver set the GPU up on another thread, while this one imports torch. Each takes seconds."""
    kind, _, index = (device or "cuda").partition(":")
    if kind != "cuda" or not has_gpu():
        return
    library = ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_int()
    if library.cuDeviceGet(ctypes.byref(handle), int(index) if index.isdecimal() else 0):
        return
    context = ctypes.pointer(ctypes.c_void_p())
    threading.Thread(target=library.cuDevicePrimaryCtxRetain, args=(context, handle), daemon=True).start()


def has_gpu() -> bool:
    return bool(gpus())


def chosen_gpu(device: str | None) -> Gpu | None:
    """The GPU that `--device` means, if it means one that exists."""
    kind, _, index = (device or "cuda").partition(":")
    ordinal = int(index) if index.isdecimal() else 0
    return dict(enumerate(gpus())).get(ordinal) if kind == "cuda" else None


def gib(size_bytes: float) -> str:
    if 0 < size_bytes < 2**30 / 10:
        return f"{size_bytes / 2**20:.1f} MiB"
    return f"{size_bytes / 2**30:.1f} GiB"


def host_budget_bytes() -> int:
    """What a worker on a CPU may use, unless it is told."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
