"""Hands a network its tensors, on the device. A missing, extra or misshapen tensor is named."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.weights.files import index_files, weight_files
from inkmill.pipeline.weights.names import short_name
from inkmill.pipeline.weights.quantized import StoredTensor
from inkmill.pipeline.weights.reader import DTYPES, Reader
from inkmill.pipeline.weights.rotation import GROUP, rotate

log = logging.getLogger(__name__)

_EXPANDED_ROWS = 8192  # at a time, so that a vocabulary's table is never whole in fp32
_HOST_AHEAD_BYTES = 2**30


class Weights(Protocol):
    """A network builds itself by asking for each tensor that its configuration implies."""

    def take(self, name: str, *shape: int) -> Tensor: ...

    def take_rotated(self, name: str, rows: int, columns: int) -> tuple[Tensor, Tensor] | None:
        """The int8 matrix W·H and an fp32 scale for each row, if it is stored so, in groups of 256.

        Otherwise the answer is None, and the tensor is still there for `take`.
        """

    def skip(self, name: str, *shape: int, required: bool = True) -> None:
        """Check a tensor that is never used, without reading it."""

    def finish(self) -> None:
        """Refuse whatever was neither taken nor skipped."""


class BlankWeights:
    """Zeros for every tensor, to build a network with no checkpoint. It notes what was asked for."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self.shapes: dict[str, tuple[int, ...]] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        self.skip(name, *shape)
        return torch.zeros(shape, device=self._device, dtype=self._dtype)

    def take_rotated(self, name: str, rows: int, columns: int) -> None:
        return None

    def skip(self, name: str, *shape: int, required: bool = True) -> None:
        self.shapes[name] = shape

    def finish(self) -> None:
        return


class StoredWeights:
    """The tensors of one network, read from a folder of the published layout or from `tensors`.

    Reading begins at once. `borrow` is asked for a tensor that is missing, and may answer with several.
    """

    def __init__(
        self,
        source: Path | str,
        device: torch.device,
        dtype: torch.dtype,
        *,
        tensors: Mapping[str, StoredTensor] | None = None,
        borrow: Callable[[str], Mapping[str, StoredTensor]] = lambda _: {},
        memory_gib: float | None = None,
    ) -> None:
        label = Path(source).name
        if tensors is None:
            tensors = index_files(label, weight_files(Path(source)))
        self._source = source
        self._dtype = dtype
        self._tensors = dict(tensors)
        self._borrow = borrow
        extents = [extent for name in sorted(tensors, key=_by_layer) for extent in tensors[name].parts]
        self._reader = Reader(extents, device, _ahead_bytes(device, memory_gib))
        log.info("Loading the %s", label, extra={"tensors": len(tensors)})
        # disable=None: anywhere but on a terminal, a bar would break up the lines of the log.
        self._progress = tqdm(
            total=len(tensors), desc=f"Loading {label}", unit=" tensors", delay=1, disable=None
        )

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self._claim(name, shape)
        parts = [self._expand(stored, self._reader.read(extent)) for extent in stored.parts]
        tensor = torch.cat(parts, stored.axis) if len(parts) > 1 else parts[0]
        if _is_video_kernel(stored.shape, shape):
            tensor = tensor[:, :, -1].contiguous()
        return tensor.view(shape)

    def take_rotated(self, name: str, rows: int, columns: int) -> tuple[Tensor, Tensor] | None:
        stored = self._tensors.get(short_name(name))
        if not stored or stored.group != GROUP or stored.parts[0].dtype != "I8":
            return None
        self._claim(name, (rows, columns))
        matrix = self._reader.read(stored.parts[0])
        return matrix, _row_scales(stored, matrix.device)

    def skip(self, name: str, *shape: int, required: bool = True) -> None:
        if required or short_name(name) in self._tensors:
            self._claim(name, shape)

    def finish(self) -> None:
        self._reader.close()
        self._progress.close()
        if extra := sorted({tensor.name for tensor in self._tensors.values()}):
            more = f" and {len(extra) - 5} more" if len(extra) > 5 else ""
            raise SetupError(
                f"{self._source} has tensors that config.json has no place for: {', '.join(extra[:5])}{more}."
            )

    def _claim(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        key = short_name(name)
        if key not in self._tensors:
            self._tensors.update(self._borrow(key))
        if key not in self._tensors:
            raise SetupError(f"The tensor {name} is missing from {self._source}.")
        stored = self._tensors.pop(key)
        if _squeezed(stored.shape) != _squeezed(shape) and not _is_video_kernel(stored.shape, shape):
            raise SetupError(
                f"The tensor {name} in {self._source} has the shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        self._progress.update()
        return stored

    def _expand(self, stored: StoredTensor, values: Tensor) -> Tensor:
        if not stored.scale:
            return values.to(self._dtype)
        scales = _row_scales(stored, values.device).view(-1, *[1] * (values.dim() - 1))
        expanded = torch.empty_like(values, dtype=self._dtype)
        for start in range(0, len(values), _EXPANDED_ROWS):
            rows = slice(start, start + _EXPANDED_ROWS)
            scaled = values[rows].float() * scales[rows]
            expanded[rows] = rotate(scaled, stored.group) if stored.group else scaled
        return expanded


def _row_scales(stored: StoredTensor, device: torch.device) -> Tensor:
    assert stored.scale
    scales = torch.frombuffer(bytearray(stored.scale.read()), dtype=DTYPES[stored.scale.dtype])
    return scales.float().expand(stored.shape[0]).contiguous().to(device)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """GGUF drops axes of length 1, and Wan's files add some."""
    return [length for length in shape if length != 1]


def _is_video_kernel(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """A causal convolution sees a still picture through the last frame of its kernel alone."""
    return len(stored) == 5 and stored[:2] + stored[3:] == wanted


def _by_layer(name: str) -> str:
    """A key that sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)


def _ahead_bytes(device: torch.device, memory_gib: float | None) -> int:
    """A small share of the device, so that a model which only just fits can still be loaded."""
    if device.type != "cuda":
        return _HOST_AHEAD_BYTES
    total: int = torch.cuda.get_device_properties(device).total_memory
    if memory_gib:
        total = min(total, int(memory_gib * 2**30))
    return total // 24
