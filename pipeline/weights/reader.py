"""Moves tensors from files to a device, on several threads and ahead of their use."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.weights.headers import Extent
from inkmill.pipeline.weights.quantized import EIGHT_BITS, FLOATS, GGUF_BLOCKS

_THREADS = 16  # Each copies from the page cache at only a few GB a second, far less than the GPU's link.
_CHUNK_BYTES = 16 * 2**20
_GGUF_CHUNK_VALUES = 2**20  # few enough that numpy's passes over them stay in the processor's cache
DTYPES: dict[str, torch.dtype] = {word: getattr(torch, name) for word, name in (FLOATS | EIGHT_BITS).items()}


class Reader:
    """Reads the extents that follow the latest one asked for, since a network mostly asks in their order.

    What it has read and nobody has yet asked for takes at most `ahead_bytes` of the device's memory.
    """

    def __init__(self, extents: Sequence[Extent], device: torch.device, ahead_bytes: int) -> None:
        self._order = list(extents)
        self._places = {extent: place for place, extent in enumerate(extents)}
        self._unread = set(extents)
        self._device = device
        self._ahead_bytes = ahead_bytes
        self._held_bytes = 0
        self._started: dict[Extent, tuple[Tensor, list[Future[None]]]] = {}
        self._pool = ThreadPoolExecutor(_THREADS, "weights")
        self._read_ahead(0, ahead_bytes // 2)

    def read(self, extent: Extent) -> Tensor:
        """The tensor in its stored type, except that GGUF's blocks come as fp32."""
        # Half of the allowance is kept for a network that turns to another part of the file.
        allowance = self._ahead_bytes // 2
        if extent not in self._started:
            allowance = self._ahead_bytes
            self._start(extent)
        tensor, chunks = self._started.pop(extent)
        self._held_bytes -= tensor.nbytes
        self._read_ahead(self._places.get(extent, len(self._order)), allowance)
        try:
            for chunk in chunks:
                chunk.result()
        except OSError as error:
            raise SetupError(f"{extent.path} cannot be read: {error}") from None
        return tensor

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._started.clear()

    def _read_ahead(self, first: int, allowance: int) -> None:
        for place in range(first, len(self._order)):
            extent = self._order[place]
            if extent not in self._unread:
                continue
            nbytes = extent.count * _dtype(extent).itemsize
            if nbytes > self._ahead_bytes // 4:  # its own chunks keep every thread busy when its turn comes
                continue
            if self._held_bytes + nbytes > allowance:
                return
            self._start(extent)

    def _start(self, extent: Extent) -> None:
        tensor = torch.empty(extent.shape, dtype=_dtype(extent), device=self._device)
        if extent.dtype in GGUF_BLOCKS:
            values, fill, step = tensor.view(-1), _expand_blocks, _GGUF_CHUNK_VALUES
        elif tensor.nbytes == extent.nbytes:
            values, fill, step = tensor.view(-1).view(torch.uint8), _copy_bytes, _CHUNK_BYTES
        else:
            raise SetupError(f"{extent.path} is damaged: a tensor's size does not match its shape.")
        chunks = [
            self._pool.submit(fill, extent, start, values[start : start + step])
            for start in range(0, len(values), step)
        ]
        self._unread.discard(extent)
        self._started[extent] = (tensor, chunks)
        self._held_bytes += tensor.nbytes


def _dtype(extent: Extent) -> torch.dtype:
    return DTYPES.get(extent.dtype, torch.float32)


@torch.inference_mode()
def _copy_bytes(extent: Extent, start: int, target: Tensor) -> None:
    if target.device.type == "cpu":
        _read_into(target, extent, start)
        return
    with torch.cuda.device(target.device):
        # torch keeps pinned buffers for reuse, so each thread pays for one only once.
        pinned = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)[: len(target)]
        _read_into(pinned, extent, start)
        target.copy_(pinned)


@torch.inference_mode()
def _expand_blocks(extent: Extent, start: int, target: Tensor) -> None:
    import gguf

    kind = gguf.GGMLQuantizationType[extent.dtype]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.empty(len(target) // block_values * block_bytes, dtype=torch.uint8)
    _read_into(blocks, extent, start // block_values * block_bytes)
    target.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)))


def _read_into(buffer: Tensor, extent: Extent, start: int) -> None:
    with extent.path.open("rb") as file:
        file.seek(extent.offset + start)
        if file.readinto(buffer.numpy().data) != len(buffer):
            raise OSError("it was cut short while it was being read")
