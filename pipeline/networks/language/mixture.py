"""A mixture of experts, as a decoder layer's MLP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from inkmill.pipeline.kernels.experts import Bank, Router
from inkmill.pipeline.networks.language.decoder import Move, Pass
from inkmill.pipeline.networks.language.expert_store import Banks, ExpertStore
from inkmill.pipeline.networks.language.passes import NextTokens, PackedPass


@dataclass(frozen=True)
class Mixture:
    """With `total`, this process has only some of the experts, and that adds up every process's result."""

    gain: Tensor  # of the norm before it
    router: Router
    store: ExpertStore
    layer: int
    total: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        assert isinstance(run, PackedPass)
        # A few rows choose few experts, so they read those from the host, and fetch none.
        with self.store.open(self.layer, fetch=not isinstance(run, NextTokens)) as banks:
            self._add(x, run, banks)
        return x

    def moved(self, move: Move) -> Self:
        """The store decides where the experts are."""
        return self

    def _add(self, x: Tensor, run: PackedPass, banks: Sequence[Banks]) -> None:
        kernels = run.kernels
        experts = kernels.experts
        gate_up = [each.gate_up for each in banks]
        down = [each.down for each in banks]
        form = down[0].matrices.format
        routing = experts.route(experts.logits(x, self.router, run.pack), self.router, run.pack)

        hidden = x.new_empty(routing.experts.numel(), _inner(down[0]))
        experts.swiglu(kernels.rms_norm(x, self.gain, run.pack, form), gate_up, routing, hidden)
        rounded = kernels.operand(hidden, form)
        del hidden
        parts = x.new_empty(routing.experts.numel(), x.shape[1])
        if self.total:
            parts.zero_()
        experts.project(rounded, down, routing, parts)
        if self.total:
            own = torch.zeros_like(x)
            experts.combine(own, parts, routing)
            x += self.total(own)
        else:
            experts.combine(x, parts, routing)


def _inner(bank: Bank) -> int:
    return bank.matrices.data.shape[2]
