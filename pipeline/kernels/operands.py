"""What a matrix product reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from inkmill.pipeline.kernels.formats import Format


class Operand(NamedTuple):
    """Activations [rows, inner] or weights [columns, inner]. In eight bits, each row has a scale."""

    data: Tensor
    scale: Tensor | None = None
    name: str = ""  # Weights have the name of their layout, by which an adapter finds them.
    bias: Tensor | None = None

    @property
    def format(self) -> Format:
        return Format.of(self.data.dtype)

    @property
    def restored(self) -> Tensor:
        """In fp32, with the scales applied. int8's rotation is not undone."""
        return self.data.float() * (1 if self.scale is None else self.scale[:, None])


# The weights of one product, for each of a model's streams. A lane's `stream` says which it reads.
Streams = Sequence[Operand]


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
