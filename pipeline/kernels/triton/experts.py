"""The portable kernels for a mixture of experts. The host never learns the routing, so it never waits."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from inkmill.pipeline.kernels.experts import Bank, Experts, Router, Routing
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import Pack
from inkmill.pipeline.kernels.triton import grouped
from inkmill.pipeline.kernels.triton.overlap import overlapping
from inkmill.pipeline.kernels.triton.routing import choose, combine, place, score, score_one
from inkmill.pipeline.kernels.triton.tilings import Tiled

FEW_ROWS = 16
_ROUTED_ROWS = 16  # for each program that chooses
_PLACED_PARTS = 128  # for each program that sorts
_COMBINED_VALUES = 1024


@dataclass(frozen=True)
class SortedRouting(Routing):
    order: Tensor  # The parts' numbers, in tiles that each belong to one expert, and are padded with -1.
    starts: Tensor  # each expert's first tile


class FusedExperts(Experts):
    """For passes with many rows, in which the products are bound by the tensor cores."""

    tile_rows = 128
    arranged = False  # whether the matrices are in the order that `HopperKernels` gives them
    overlap = False
    _depth_bytes = 128
    _programs = 1  # for each processor
    _scoring = (64, 128, 64)  # the height, breadth and depth of a router's tile
    _tilings: tuple[dict[str, int], ...] = (
        {"breadth": 256, "num_stages": 4, "num_warps": 8},
        {"breadth": 256, "num_stages": 3, "num_warps": 8},
        {"breadth": 128, "num_stages": 3, "num_warps": 8},
    )

    def __init__(self, dtype: torch.dtype, eps: float) -> None:
        self.dtype = dtype
        self.eps = eps
        self._by_expert = Tiled(grouped.by_expert, self._tilings)

    def logits(self, x: Tensor, router: Router, pack: Pack) -> Tensor:
        experts, _, width = router.weights.shape
        height, breadth, depth = self._scoring
        out = x.new_empty(len(x), experts, dtype=torch.float32)
        grid = (cdiv(len(x), height), cdiv(2 * experts, breadth))
        tiling = (height, breadth, tile_depth(width, depth))
        score[grid](x, router.weights, out, len(x), self.eps, experts, width, *tiling, num_warps=8)
        return out

    def route(self, logits: Tensor, router: Router, pack: Pack) -> SortedRouting:
        rows, routed = logits.shape
        everyone = routed + router.shared
        span = next_power_of_2(everyone + 1)
        experts = logits.new_empty(rows, router.choices, dtype=torch.int32)
        shares = logits.new_empty(rows, router.choices)
        starts = experts.new_empty(span)
        counts = ranks = None
        height = _ROUTED_ROWS
        if self.tile_rows == FEW_ROWS:
            height = next_power_of_2(rows)
            order = experts.new_empty(everyone * FEW_ROWS)
        else:
            order = experts.new_full((experts.numel() + everyone * self.tile_rows,), -1)
            counts = experts.new_zeros(span)
            ranks = torch.empty_like(experts)
        outputs = (experts, shares, ranks, counts, starts, order)
        shape = (routed, router.top_k, router.shared, span, self.tile_rows, height)
        options = {"num_warps": min(4, height), **overlapping(self.overlap)}
        choose[(cdiv(rows, height),)](logits, pack.table, *outputs, rows, pack.block_rows, *shape, **options)
        if ranks is not None:
            parts = experts.numel()
            place[(cdiv(parts, _PLACED_PARTS),)](
                experts, ranks, counts, starts, order, parts, span, self.tile_rows, _PLACED_PARTS
            )
        return SortedRouting(pack, experts, shares, order, starts)

    def combine(self, total: Tensor, parts: Tensor, routing: Routing) -> None:
        rows, width = total.shape
        shape = (routing.experts.shape[1], width, _COMBINED_VALUES)
        combine[rows, cdiv(width, _COMBINED_VALUES)](
            total, parts, routing.experts, routing.shares, *shape, **overlapping(self.overlap)
        )

    def _grouped(self, x: Operand, bank: Bank, routing: Routing, out: Tensor, gated: bool) -> None:
        assert isinstance(routing, SortedRouting)
        experts, columns, inner = bank.matrices.data.shape
        self._by_expert.launch(
            (self._programs * processors(out.device),),
            *(x.data, x.scale, bank.matrices.data, bank.matrices.scale, out),
            *(routing.order, routing.starts, bank.first, experts),
            *(routing.experts.shape[1] if gated else 1, columns, inner, "swiglu" if gated else "store"),
            *(self.arranged, len(routing.starts), self.tile_rows),
            depth=tile_depth(inner, self._depth_bytes // x.data.element_size()),
            **overlapping(self.overlap),
        )


class FewRowExperts(FusedExperts):
    """For the next token of a few texts. Only the chosen experts are read, even from the host's memory."""

    tile_rows = FEW_ROWS
    _depth_bytes = 256
    _programs = 3
    _tilings = ({"breadth": 32, "num_stages": 6, "num_warps": 4},)

    def logits(self, x: Tensor, router: Router, pack: Pack) -> Tensor:
        experts, _, width = router.weights.shape
        out = x.new_empty(len(x), experts, dtype=torch.float32)
        shape = (width, next_power_of_2(width))
        score_one[experts, len(x)](
            x, router.weights, out, self.eps, *shape, num_warps=8, **overlapping(self.overlap)
        )
        return out


def tile_depth(inner: int, most: int) -> int:
    """The largest power of 2 that divides `inner`, up to `most`."""
    return min(most, inner & -inner)


@cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter runs on a CPU.
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
