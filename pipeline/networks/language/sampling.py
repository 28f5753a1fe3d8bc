"""Chooses the next token of many texts at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.kernels.decode.plain import DecodeKernels

MAX_TOP_K = 2048


class Sampling(NamedTuple):
    """How one text's tokens are chosen. A temperature of 0 takes the likeliest."""

    temperature: float = 0.0
    top_k: int = MAX_TOP_K
    top_p: float = 1.0


def sample(kernels: DecodeKernels, logits: Tensor, settings: Tensor) -> Tensor:
    """A token for each row of `logits`. A row of `settings` is a `Sampling` and a uniform random number."""
    temperature, top_k, top_p, uniform = settings.unbind(dim=1)
    scores, tokens = logits.topk(min(MAX_TOP_K, logits.shape[1]))
    ranked = torch.arange(scores.shape[1], device=scores.device) < top_k[:, None]
    tempered = scores / temperature.clamp(min=1e-6)[:, None]
    chances = tempered.masked_fill(~ranked, -torch.inf).softmax(dim=1)
    nucleus = ranked & (chances.cumsum(dim=1) - chances < top_p[:, None])
    columns = torch.stack([temperature, nucleus.sum(dim=1), uniform])
    drawn = tokens.gather(1, kernels.sample(scores, *columns)[:, None])[:, 0]
    return torch.where(temperature > 0, drawn, logits.argmax(dim=1))
