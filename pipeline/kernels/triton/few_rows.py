"""The kernels for the next token of a few texts, whose products are bound by reading the weights."""

import torch
from torch import Tensor
from triton import cdiv

from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Operand, Streams
from inkmill.pipeline.kernels.pack import Pack, Places
from inkmill.pipeline.kernels.triton import grouped
from inkmill.pipeline.kernels.triton.cached_attention import SPLITS, attend_split, merge_splits
from inkmill.pipeline.kernels.triton.experts import FEW_ROWS, FewRowExperts, tile_depth
from inkmill.pipeline.kernels.triton.kernels import FusedKernels
from inkmill.pipeline.kernels.triton.overlap import overlapping

_DEPTH_BYTES = 256
_TILING = {"breadth": 16, "num_stages": 6, "num_warps": 2}
_KEYS = 64  # in a tile


class FewRowKernels(FusedKernels):
    """They read the matrices that `others` arranged. A pack is one lane, of at most 16 rows."""

    def __init__(self, others: Kernels) -> None:
        shape = (others.head_dim, others.eps, others.shared_heads, others.late_gains)
        super().__init__(others.dtype, *shape, block_rows=FEW_ROWS)
        self._arranged = others.name == "hopper"
        self.experts = FewRowExperts(self.dtype, self.eps)
        self.experts.arranged = self._arranged
        self.overlap = self.experts.overlap = others.name == "hopper"

    def product(self, x: Operand, matrix: Operand, rows: slice = slice(None)) -> Tensor:
        return self._few(x, matrix, self._new(x, len(matrix.data)), "store", arranged=False)

    def swiglu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        return self._few(x, matrices[0], self._new(x, len(matrices[0].data) // 2), "swiglu", self._arranged)

    def accumulate(self, total: Tensor, x: Operand, matrices: Streams, gate: Tensor, pack: Pack) -> None:
        """A language model's gate is all ones, so it is not read."""
        self._few(x, matrices[0], total, "add", self._arranged)

    def attend_cached(self, qkv: Tensor, places: Places, layer: int) -> Tensor:
        _, layers, _, key_heads, head_dim = places.caches[0].shape
        heads = key_heads * self.shared_heads
        totals = qkv.new_empty(len(qkv), heads, SPLITS, head_dim, dtype=torch.float32)
        weights = totals.new_empty(len(qkv), heads, SPLITS)
        out = qkv.new_empty(len(qkv), heads * head_dim)
        shape = (layer, layers, key_heads, self.shared_heads, head_dim)
        options = overlapping(self.overlap)
        attend_split[SPLITS, key_heads, len(qkv)](
            qkv, places.table, totals, weights, *shape, _KEYS, **options
        )
        merge_splits[heads, len(qkv)](qkv, places.table, totals, weights, out, *shape, **options)
        return out

    def _packed_product(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        return self._few(x, matrices[0], self._new(x, len(matrices[0].data)), "store", self._arranged)

    def _new(self, x: Operand, columns: int) -> Tensor:
        return x.data.new_empty(len(x.data), columns, dtype=self.dtype)

    def _few(self, x: Operand, matrix: Operand, out: Tensor, ending: str, arranged: bool) -> Tensor:
        columns, inner = matrix.data.shape
        grouped.few_rows[(cdiv(columns, _TILING["breadth"]),)](
            *(x.data, x.scale, matrix.data, matrix.scale, matrix.bias, out),
            *(len(out), columns, inner, ending, arranged, FEW_ROWS),
            depth=tile_depth(inner, _DEPTH_BYTES // x.data.element_size()),
            **_TILING,
            **overlapping(self.overlap),
        )
        return out
