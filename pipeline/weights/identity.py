"""Tells one model's weights from another's by their contents, without reading them all. No torch here."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.weights.files import PARTS, files_here, fingerprint, single_files

# Training or merging changes whole matrices, so it shows in blocks that are spread evenly over the file.
_BLOCKS = 256
_BLOCK_BYTES = 2**15


def loaded_weights(checkpoint: Checkpoint, options: EngineOptions) -> dict[str, str]:
    """A mark for the checkpoint, and one for each part that a single file replaces. It may download."""
    return _marks(checkpoint, single_files(options))


def visible_weights(checkpoint: Checkpoint, options: EngineOptions) -> dict[str, str]:
    """As many of those marks as the files on this machine give."""
    replaced = {part: files_here(getattr(options, part) or "") for part in PARTS}
    return _marks(checkpoint, replaced)


def _marks(checkpoint: Checkpoint, replaced: Mapping[str, Sequence[Path]]) -> dict[str, str]:
    marks = {part: _mark(paths) for part, paths in replaced.items() if paths}
    if checkpoint.commit:
        marks["checkpoint"] = checkpoint.commit
        return marks
    folder = checkpoint.folder
    if own := sorted([*folder.glob("*/[!.]*.safetensors"), *folder.glob("*/[!.]*.gguf")]):
        marks["checkpoint"] = _mark(own)
    return marks


def _mark(paths: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(_sample(path, fingerprint(path)) for path in paths)).hexdigest()


@lru_cache
def _sample(path: Path, _fingerprint: str) -> bytes:
    """The digest of a file's size and of its blocks, which cover all of a file of up to 8 MiB."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.digest()
