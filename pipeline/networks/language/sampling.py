"""Chooses the next token of many texts at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.networks.language.config import MAX_TOP_K

_UNIT = 2.0**40  # Chances are added up as integers, so that no order of adding can change a token.


class Sampling(NamedTuple):
    """How one text's tokens are chosen. A temperature of 0 takes the likeliest."""

    temperature: float = 0.0
    top_k: int = MAX_TOP_K
    top_p: float = 1.0


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """A token for each row of `logits`. A row of `settings` is a `Sampling` and a uniform random number."""
    temperature, top_k, top_p, uniform = settings.split(1, dim=1)
    scores, tokens = logits.topk(min(MAX_TOP_K, logits.shape[1]))
    ranked = torch.arange(scores.shape[1], device=scores.device) < top_k
    chances = torch.exp((scores - scores[:, :1]) / temperature.clamp(min=1e-6))
    running = (chances * _UNIT * ranked).long().cumsum(dim=1)
    last = (running < top_p * running[:, -1:]).sum(dim=1, keepdim=True).clamp(max=scores.shape[1] - 1)
    drawn = (running <= uniform * running.gather(1, last)).sum(dim=1, keepdim=True).minimum(last)
    return torch.where(temperature > 0, tokens.gather(1, drawn), logits.argmax(dim=1, keepdim=True))[:, 0]
