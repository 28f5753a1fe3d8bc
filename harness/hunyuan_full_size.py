"""HunyuanImage at its published size, with random weights that are made on the device."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from harness.hunyuan_checkpoint import DISTILLED, GENERATION, PUBLISHED, weight, write_configuration
from harness.random_checkpoint import RandomWeights

SYSTEM_TOKENS = 1200  # about what the published system prompt has
_MOST_ROWS = 2**15


@dataclass(frozen=True)
class HunyuanWeights(RandomWeights):
    def take(self, name, *shape):
        return weight(name, shape, self.device).to(self.dtype)


def random_weights(_part, device, dtype):
    return HunyuanWeights(device, dtype)


def evenly_routed_weights(part, device, dtype):
    steered_logits()  # The kernels have been checked by the time that any weights are opened.
    return random_weights(part, device, dtype)


def configuration(distilled=False, layers=32):
    config = PUBLISHED | {"num_hidden_layers": layers} | (DISTILLED if distilled else {})
    generation = GENERATION | {"diff_infer_steps": 8 if distilled else 50}
    folder = Path(tempfile.mkdtemp(prefix="inkmill-hunyuan-"))
    return write_configuration(folder, config, generation, SYSTEM_TOKENS)


@cache
def steered_logits():
    """From now on the routers still run, but their results are replaced by this table, which routes evenly.

    Random weights would send most rows to a few experts, which flatters a kernel.
    """
    from inkmill.pipeline.kernels.triton.experts import FewRowExperts, FusedExperts

    generator = torch.Generator("cuda").manual_seed(0)
    table = torch.randn(_MOST_ROWS, PUBLISHED["num_experts"], device="cuda", generator=generator)
    for kind in (FusedExperts, FewRowExperts):
        kind.logits = lambda self, x, *rest, real=kind.logits: (real(self, x, *rest), table[: len(x)])[1]
    return table
