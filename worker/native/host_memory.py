"""Keeps a worker's own memory flat, however many sizes it draws."""

import asyncio
import ctypes
import os

RETURN_SECONDS = 10

# torch keeps something in host memory for each shape of convolution. On a CPU that is a kernel, in two caches
# of 1,024: 700 MiB after 300 sizes. On a GPU it is one of cuDNN's plans, up to 10,000 of some 200 KiB each.
_KERNEL_CACHES = {
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT": "1000",
}


def bound_kernel_caches() -> None:
    """Call it before torch's first convolution."""
    for variable, entries in _KERNEL_CACHES.items():
        os.environ.setdefault(variable, entries)


async def return_freed_memory() -> None:
    """On a CPU, tensors come from malloc, and glibc keeps some 250 MiB of those that were freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        await asyncio.to_thread(trim, 0)
