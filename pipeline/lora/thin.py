"""Rewrites a LoKr or LoHa of low rank as the plain LoRA that equals it, which is quicker to apply."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from inkmill.pipeline.kernels.operands import Term
from inkmill.pipeline.lora.format import MOST_THIN_RANK


def thin_factors(term: Term) -> tuple[Tensor, Tensor] | None:
    """Up and down, whose product is the term's change. None if they would be too wide."""
    if not term.second:
        return term.first[0], term.first[1]
    if math.prod(side[0].shape[1] for side in (term.first, term.second)) > MOST_THIN_RANK:
        return None
    first_up, first_down = _pair(term.first)
    second_up, second_down = _pair(term.second)
    if term.is_kronecker:
        return torch.kron(first_up, second_up), torch.kron(first_down, second_down)
    up = first_up[:, :, None] * second_up[:, None]
    down = first_down[:, None] * second_down[None]
    return up.flatten(1), down.flatten(0, 1)


def _pair(side: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return side[0], side[1] if len(side) == 2 else torch.eye(side[0].shape[1])
