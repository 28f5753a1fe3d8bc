"""The tables and products that networks of sound's codes load alike."""

import torch
from torch import Tensor

from inkmill.pipeline.kernels.decode.plain import Linear
from inkmill.pipeline.weights.stored import Weights


def take_linear(weights: Weights, name: str, inputs: int, outputs: int) -> Linear:
    return Linear(weights.take(f"{name}.weight", outputs, inputs), weights.take(f"{name}.bias", outputs))


class Codebooks:
    """One table of vectors for each code of a frame."""

    def __init__(self, tables: list[Tensor]) -> None:
        self._table = torch.cat(tables)
        sizes = torch.tensor([len(table) for table in tables], device=self._table.device)
        self._starts = sizes.cumsum(0) - sizes
        self._last_codes = sizes - 1

    def __call__(self, codes: Tensor) -> Tensor:
        """The sum of each frame's vectors. A code past the end of its table counts as the last."""
        rows = (codes.minimum(self._last_codes) + self._starts).flatten(0, -2)
        summed = torch.nn.functional.embedding_bag(rows, self._table, mode="sum")
        return summed.view(*codes.shape[:-1], -1)
