"""Reads one component's safetensors straight to the device. A missing, extra or misshapen tensor is named."""

import json
import logging
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from inkmill.pipeline.errors import SetupError

log = logging.getLogger(__name__)

_STEMS = ("diffusion_pytorch_model", "model")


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


class StoredWeights:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._folder, self._dtype = folder, dtype
        self._files = {}
        for path in _shards(folder):
            try:
                file = safe_open(path, framework="pt", device=str(device))
            except (OSError, SafetensorError) as error:
                raise SetupError(f"{path} cannot be read as safetensors: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))
        log.info("Loading the %s", folder.name, extra={"tensors": len(self._files)})
        # disable=None: anywhere but on a terminal, a bar would break up the lines of the log.
        self._progress = tqdm(
            total=len(self._files), desc=f"Loading {folder.name}", unit=" tensors", delay=1, disable=None
        )

    def take(self, name: str, *shape: int) -> Tensor:
        file = self._files.get(name)
        self.skip(name, *shape)
        assert file is not None
        tensor: Tensor = file.get_tensor(name)
        # On a CPU it is a view of the file, at any alignment, and alignment can change a product's bits.
        return tensor.to(self._dtype, copy=tensor.device.type == "cpu")

    def take_rotated(self, name: str, rows: int, columns: int) -> tuple[Tensor, Tensor] | None:
        return None

    def skip(self, name: str, *shape: int, required: bool = True) -> None:
        if name not in self._files:
            if required:
                raise SetupError(f"The tensor {name} is missing from {self._folder}.")
            return
        stored = self._files.pop(name).get_slice(name)
        if (found := tuple(stored.get_shape())) != shape:
            raise SetupError(
                f"The tensor {name} in {self._folder} has the shape {list(found)}, "
                f"but config.json implies {list(shape)}."
            )
        if stored.get_dtype() not in ("BF16", "F16", "F32", "F64"):
            raise SetupError(
                f"The tensor {name} in {self._folder} is stored as {stored.get_dtype()}. Quantized "
                "checkpoints are not read: use the original, with --precision fp8 if you want it."
            )
        self._progress.update()

    def finish(self) -> None:
        self._progress.close()
        if extra := sorted(self._files):
            more = f" and {len(extra) - 5} more" if len(extra) > 5 else ""
            raise SetupError(
                f"{self._folder} has tensors that config.json has no place for: {', '.join(extra[:5])}{more}."
            )


def _shards(folder: Path) -> list[Path]:
    for stem in _STEMS:
        if (index := folder / f"{stem}.safetensors.index.json").is_file():
            try:
                names = set(json.loads(index.read_bytes())["weight_map"].values())
            except (ValueError, KeyError) as error:
                raise SetupError(f"{index} is not an index of shards: {error!r}") from None
            return [folder / name for name in sorted(names)]
        if (single := folder / f"{stem}.safetensors").is_file():
            return [single]
    raise SetupError(f"{folder} has no .safetensors weights. Other formats can run code, and are never read.")
