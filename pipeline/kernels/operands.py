"""What a matrix product reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.kernels.formats import Format, rotation_group
from inkmill.pipeline.weights.rotation import rotate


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

    def unrounded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """Some rows of activations, as nearly as they were before they took their number format."""
        if self.scale is None:
            return self.data[rows]
        values = self.data[rows].float() * self.scale[rows, None]
        if self.format is Format.INT8:
            values = rotate(values, rotation_group(values.shape[1]))
        return values.to(dtype)


# The weights of one product, for each of a model's streams. A lane's `stream` says which it reads.
Streams = Sequence[Operand]


@dataclass(frozen=True)
class Update:
    """A low-rank addition to one product: `x @ down.T @ up.T`. The weights themselves never change."""

    down: Operand  # [rank, inner]
    up: Tensor  # [columns, rank]

    @property
    def nbytes(self) -> int:
        return self.down.data.nbytes + self.up.nbytes


class Term(NamedTuple):
    """One file's change to one layer's weights. Each side is a matrix, or a product of two."""

    columns: range
    first: Sequence[Tensor]
    second: Sequence[Tensor] = ()  # A plain LoRA has none.
    is_kronecker: bool = False  # LoKr takes the Kronecker product of its sides, and LoHa their elements'.

    def change(self) -> Tensor:
        first = reduce(torch.mm, self.first)
        if not self.second:
            return first
        second = reduce(torch.mm, self.second)
        return torch.kron(first, second) if self.is_kronecker else first * second


@dataclass(frozen=True)
class FullUpdate:
    """An addition of high rank. Its matrix is made for each product, since all would be a second model."""

    shape: tuple[int, int]  # columns and inner
    terms: Sequence[Term]

    @property
    def nbytes(self) -> int:
        return sum(factor.nbytes for term in self.terms for factor in (*term.first, *term.second))

    def matrix(self) -> Tensor:
        if len(self.terms) == 1 and len(self.terms[0].columns) == self.shape[0]:
            return self.terms[0].change()
        total = self.terms[0].first[0].new_zeros(self.shape)
        for term in self.terms:
            total[term.columns.start : term.columns.stop].add_(term.change())
        return total


@dataclass(frozen=True, eq=False)
class Adapter:
    """All of a job's LoRAs as one, with their scales folded in."""

    digest: bytes  # of the files and the scales
    updates: Mapping[str, Update | FullUpdate]

    @property
    def nbytes(self) -> int:
        return sum(update.nbytes for update in self.updates.values())
