"""The operations of a mixture of experts, in plain PyTorch. The faster sets subclass them.

A row has several choices: its routed experts, and then the shared ones. What an expert makes of a row is a
part, and the part of row r's choice c is number `r * choices + c`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import Pack


class Router(NamedTuple):
    """Scores each expert for a row, after an RMS norm whose gain is folded into `weights`."""

    weights: Tensor  # [routed experts, 2, width]: two terms in the working precision, whose sum is fp32's
    top_k: int
    shared: int  # Every row also goes to this many, which are numbered after the routed ones.

    @classmethod
    def of(cls, weights: Tensor, dtype: torch.dtype, top_k: int, shared: int) -> "Router":
        rounded = weights.to(dtype)
        return cls(torch.stack([rounded, (weights - rounded).to(dtype)], dim=1), top_k, shared)

    @property
    def choices(self) -> int:
        return self.top_k + self.shared


class Bank(NamedTuple):
    """One matrix of each of some consecutive experts, as [experts, columns, inner]."""

    first: int
    matrices: Operand


@dataclass(frozen=True)
class Routing:
    pack: Pack
    experts: Tensor  # [rows, choices], and -1 in a row of padding
    shares: Tensor  # [rows, choices]


class Experts:
    """A row's bits depend neither on the other lanes, nor on how the experts are divided into banks."""

    def __init__(self, product: Callable[[Operand, Operand], Tensor], dtype: torch.dtype, eps: float) -> None:
        self._product = product
        self.dtype = dtype
        self.eps = eps

    def logits(self, x: Tensor, router: Router, pack: Pack) -> Tensor:
        weights = router.weights.float().sum(dim=1)
        logits = weights.new_zeros(len(x), len(weights))
        for span in pack.spans:
            logits[span] = functional.rms_norm(x[span].float(), x.shape[1:], eps=self.eps) @ weights.T
        return logits

    def route(self, logits: Tensor, router: Router, pack: Pack) -> Routing:
        """A routed expert's share is its softmax among those chosen, and a shared one's is 1."""
        routed = logits.shape[1]
        experts = torch.full((pack.rows, router.choices), -1, dtype=torch.int32, device=logits.device)
        shares = logits.new_ones(experts.shape)
        for span in pack.spans:
            scores, chosen = logits[span].topk(router.top_k)
            experts[span, : router.top_k] = chosen
            experts[span, router.top_k :] = torch.arange(routed, routed + router.shared)
            shares[span, : router.top_k] = scores.softmax(dim=1)
        return Routing(pack, experts, shares)

    def swiglu(self, x: Operand, banks: Sequence[Bank], routing: Routing, out: Tensor) -> None:
        """From rows to those parts whose experts are in `banks`. A matrix has the gate's rows first."""
        for bank in banks:
            self._grouped(x, bank, routing, out, gated=True)

    def project(self, x: Operand, banks: Sequence[Bank], routing: Routing, out: Tensor) -> None:
        """From parts to parts."""
        for bank in banks:
            self._grouped(x, bank, routing, out, gated=False)

    def combine(self, total: Tensor, parts: Tensor, routing: Routing) -> None:
        """Add each row's parts to it, by their shares, in place."""
        parts = parts.unflatten(0, routing.shares.shape)
        for span in routing.pack.spans:
            total[span] += (parts[span] * routing.shares[span, :, None]).sum(dim=1)

    def _grouped(self, x: Operand, bank: Bank, routing: Routing, out: Tensor, gated: bool) -> None:
        choices = routing.experts.shape[1]
        for span in routing.pack.spans:
            experts = routing.experts[span].flatten() - bank.first
            for expert in experts[(experts >= 0) & (experts < len(bank.matrices.data))].unique().tolist():
                parts = (experts == expert).nonzero()[:, 0] + span.start * choices
                y = self._product(
                    _select(x, parts // choices if gated else parts), _select(bank.matrices, expert)
                )
                if gated:
                    gate, up = y.float().chunk(2, dim=1)
                    y = (functional.silu(gate) * up).to(out.dtype)
                out[parts] = y


def _select(operand: Operand, index: Tensor | int) -> Operand:
    return Operand(operand.data[index], None if operand.scale is None else operand.scale[index])
