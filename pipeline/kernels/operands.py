"""What a matrix product reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Operand(NamedTuple):
    """Activations [rows, inner] or weights [columns, inner]. In fp8, each row has a scale."""

    data: Tensor
    scale: Tensor | None = None
    name: str = ""  # of weights, as `layouts` has it

    @property
    def fp8(self) -> bool:
        return self.scale is not None


@dataclass(frozen=True)
class Update:
    """A low-rank addition to one product: `x @ down.T @ up.T`. The weights themselves never change."""

    down: Operand  # [rank, inner]
    up: Tensor  # [columns, rank]


@dataclass(frozen=True, eq=False)
class Adapter:
    """All of a job's LoRAs as one, with their scales folded in."""

    digest: bytes  # of the files and the scales
    updates: Mapping[str, Update]

    @property
    def nbytes(self) -> int:
        return sum(update.down.data.nbytes + update.up.nbytes for update in self.updates.values())
