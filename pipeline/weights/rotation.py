"""The Hadamard rotation of ComfyUI's int8 files. It spreads a large channel over its whole group."""

import torch
from torch import Tensor

GROUP = 256  # what the engine's int8 products rotate by

# Every row sums to the same value, unlike in Sylvester's matrix, whose first row would gather a group's mean.
_BASE = ((1, 1, 1, -1), (1, 1, -1, 1), (1, -1, 1, 1), (-1, 1, 1, 1))


def hadamard(group: int = GROUP) -> Tensor:
    """The orthogonal matrix H, in fp32. It is symmetric, and so it is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < group:
        matrix = torch.kron(matrix, torch.tensor(_BASE) / 2)
    if len(matrix) != group:
        raise ValueError(f"a rotation's group must be a power of 4, and {group} is not")
    return matrix


def rotate(x: Tensor, group: int = GROUP) -> Tensor:
    """Multiply each group of the last axis by H, in fp32. Doing it twice gives `x` back."""
    groups = x.float().unflatten(-1, (-1, group))
    return torch.matmul(groups, hadamard(group).to(x.device)).flatten(-2)
