"""Host memory that a GPU can read at the link's full speed."""

import weakref

import torch
from torch import Tensor


def pinned_bytes(count: int, device: torch.device) -> Tensor:
    """Room for this many bytes. torch's own pinned allocator would round up to a power of 2."""
    room = torch.empty(count, dtype=torch.uint8)
    if device.type == "cuda" and count:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(int(runtime.cudaHostRegister(room.data_ptr(), count, 0)))
        weakref.finalize(room.untyped_storage(), runtime.cudaHostUnregister, room.data_ptr()).atexit = False
    return room
