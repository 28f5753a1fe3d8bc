"""Says where each tensor lies in a safetensors or GGUF file, without reading any of them. No torch here."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from inkmill.pipeline.errors import SetupError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_METADATA = TypeAdapter(dict[str, str])
_OTHER_FORMATS = {
    b"PK\x03\x04": "a PyTorch pickle, which can run code and is never read",
    b"version https://git-lfs": "a Git LFS pointer, and not the file that it points to",
    b"<": "a web page",
}


class Declared(BaseModel):
    """One tensor, as a safetensors header declares it."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Declared]
    metadata: dict[str, str]
    nbytes: int  # the tensors' offsets count from here

    @property
    def file_bytes(self) -> int:
        return self.nbytes + max((tensor.data_offsets[1] for tensor in self.tensors.values()), default=0)


@dataclass(frozen=True)
class Extent:
    """The bytes of one tensor in a file."""

    path: Path
    offset: int
    nbytes: int
    dtype: str  # as the format spells it, such as BF16, F8_E4M3 or Q4_K
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def half(self, index: int) -> "Extent":
        """The first or the second half of its rows."""
        nbytes = self.nbytes // 2
        shape = (self.shape[0] // 2, *self.shape[1:])
        return replace(self, offset=self.offset + index * nbytes, nbytes=nbytes, shape=shape)

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.nbytes)


def parse_header(first_bytes: Callable[[int], bytes]) -> Header:
    """Parse a safetensors header, given a way to read the file's first bytes. Raises ValueError."""
    start = first_bytes(32)
    length = int.from_bytes(start[:8], "little")
    if length > _MAX_HEADER_BYTES or start[8:9] != b"{":
        for magic, kind in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise ValueError(f"it is {kind}")
        raise ValueError("it does not begin as a safetensors file does")
    try:
        entries = json.loads(first_bytes(8 + length)[8:])
        metadata = _METADATA.validate_python(entries.pop("__metadata__", None) or {})
        tensors = {name: Declared.model_validate(entry) for name, entry in entries.items()}
    except (ValidationError, ValueError):
        raise ValueError("its header is damaged") from None
    return Header(tensors, metadata, 8 + length)


def list_tensors(path: Path) -> tuple[dict[str, Extent], dict[str, str]]:
    """A file's tensors by name, and its metadata. Its content says which format it has."""

    def first_bytes(count: int) -> bytes:
        with path.open("rb") as file:
            return file.read(count)

    try:
        if first_bytes(4) == b"GGUF":
            return _list_gguf(path), {}
        header = parse_header(first_bytes)
        if header.file_bytes > path.stat().st_size:
            raise ValueError(f"it was cut short, and should have {header.file_bytes:,} bytes")
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read as weights: {error}.") from None
    extents = {}
    for name, tensor in header.tensors.items():
        start, stop = tensor.data_offsets
        extents[name] = Extent(path, header.nbytes + start, stop - start, tensor.dtype, tensor.shape)
    return extents, header.metadata


def _list_gguf(path: Path) -> dict[str, Extent]:
    from gguf import GGUFReader

    try:
        reader = GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"it is a GGUF file that is damaged or was cut short ({error})") from None
    extents = {}
    for tensor in reader.tensors:
        # GGUF lists the axes backwards. ComfyUI's converter reshapes some tensors, and notes how they were.
        original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = original.contents() if original else tensor.shape.tolist()[::-1]
        extents[tensor.name] = Extent(
            path, tensor.data_offset, int(tensor.n_bytes), tensor.tensor_type.name, tuple(shape)
        )
    return extents
