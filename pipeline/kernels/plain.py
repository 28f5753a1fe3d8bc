"""Each operation in plain PyTorch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.operands import Operand, Update
from inkmill.pipeline.kernels.pack import Pack, Plane

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


class PlainKernels:
    """A CPU library's rounding depends on a tensor's size, so each operation takes one lane at a time."""

    name = "plain"
    block_rows = 16  # keeps each lane's start aligned

    def __init__(self, dtype: torch.dtype, head_dim: int, eps: float, shared_heads: int = 1) -> None:
        """`shared_heads` is how many heads of queries read each head of keys and values."""
        self.dtype, self.head_dim, self.eps, self.shared_heads = dtype, head_dim, eps, shared_heads

    def replays(self, pack: Pack) -> bool:
        """Whether a pass reads nothing of this pack but its tensors, so that a graph can stand in for it."""
        return False

    def check_products(self, matrices: list[Operand], most_rows: int) -> None:
        """Make sure that a row's bits do not depend on how many rows share its product."""

    def address(self, plane: Plane) -> int:
        return plane.data.data_ptr()

    def matrix(self, weight: Tensor, fp8: bool) -> Operand:
        """A weight in the form that this class's products read."""
        return self.operand(weight, fp8)

    def operand(self, x: Tensor, fp8: bool) -> Operand:
        if not fp8:
            return Operand(x)
        scale = x.float().abs().amax(dim=1).clamp(min=1e-12) / FP8_MAX
        return Operand((x.float() / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale)

    def product(self, x: Operand, matrix: Operand, rows: slice = slice(None)) -> Tensor:
        if x.scale is None or matrix.scale is None:
            return functional.linear(x.data[rows], matrix.data)
        exact = functional.linear(x.data[rows].float(), matrix.data.float())
        return (exact * x.scale[rows, None] * matrix.scale).to(self.dtype)

    def adapt(self, y: Tensor, x: Operand, update: Update | None, rows: slice = slice(None)) -> Tensor:
        """Add an adapter's part to `y`, the product of these rows, in place."""
        return y if update is None else y.addmm_(self.product(x, update.down, rows), update.up.T)

    def modulate(self, x: Tensor, scale: Tensor, pack: Pack, fp8: bool) -> Operand:
        """Layer norm, times each block's `scale`."""

        def lane(span: slice) -> Tensor:
            normed = functional.layer_norm(x[span].float(), x.shape[1:], eps=self.eps)
            return normed * scale[span.start // pack.block_rows]

        return self.operand(self._by_lane(pack, x.shape[1], lane), fp8)

    def rms_norm(self, x: Tensor, gain: Tensor, pack: Pack, fp8: bool) -> Operand:
        def lane(span: slice) -> Tensor:
            return functional.rms_norm(x[span].float(), x.shape[1:], gain, self.eps)

        return self.operand(self._by_lane(pack, x.shape[1], lane), fp8)

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        """Views of the queries, the keys and the values."""
        width = qkv.shape[1] // (self.shared_heads + 2)
        return qkv.tensor_split([self.shared_heads * width, -width], dim=1)

    def qkv(self, x: Operand, matrix: Operand, gains: Tensor, pack: Pack) -> Tensor:
        """Queries and keys, RMS-normed with `gains` [2, head_dim] and rotated, and values, side by side."""

        def lane(span: slice) -> Tensor:
            qkv = self._lane_product(x, matrix, pack, span).float()
            for side, gain in zip(self.split(qkv)[:2], gains, strict=True):
                normed = functional.rms_norm(
                    side.unflatten(1, (-1, self.head_dim)), gain.shape, gain, self.eps
                )
                side.copy_(torch.view_as_real(_pairs(normed) * _pairs(pack.rotation[span, None])).flatten(1))
            return qkv

        return self._by_lane(pack, len(matrix.data), lane)

    def attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        queries, keys, values = self.split(qkv)

        def heads(x: Tensor) -> Tensor:
            """[heads of keys, the heads of queries that share each, rows, head_dim]"""
            grouped = x.view(len(x), keys.shape[1] // self.head_dim, -1, self.head_dim)
            return grouped.permute(1, 2, 0, 3).expand(-1, self.shared_heads, -1, -1)

        def stored(plane: Plane) -> Tensor:
            data = pack.readable(plane).data
            return data[layer % len(data)]

        def lane(span: slice) -> Tensor:
            prefix, query = pack.lane_at(span).prefix, queries[span]
            key = torch.cat([*(stored(segment.keys) for segment in prefix), keys[span]])
            value = torch.cat([*(stored(segment.values) for segment in prefix), values[span]])
            mask = _causal_mask(len(query), len(key), qkv.device) if pack.lane_at(span).causal else None
            attended = functional.scaled_dot_product_attention(heads(query), heads(key), heads(value), mask)
            return attended.permute(2, 0, 1, 3).flatten(1)

        return self._by_lane(pack, queries.shape[1], lane)

    def swiglu(self, x: Operand, matrix: Operand, pack: Pack) -> Tensor:
        """`matrix` has the gate's rows first."""

        def lane(span: slice) -> Tensor:
            gate, up = self._lane_product(x, matrix, pack, span).float().chunk(2, dim=1)
            return functional.silu(gate) * up

        return self._by_lane(pack, len(matrix.data) // 2, lane)

    def accumulate(self, total: Tensor, x: Operand, matrix: Operand, gate: Tensor, pack: Pack) -> None:
        """Add a product, times each block's `gate`, to `total` in place."""
        for span in pack.spans:
            total[span] += gate[span.start // pack.block_rows] * self._lane_product(x, matrix, pack, span)

    def expand(self, data: Tensor, scale: Tensor, out: Tensor) -> None:
        """Undo `operand`: [rows, head_dim] in fp8, with a scale for each row."""
        out.copy_(data.float() * scale[:, None])

    def pixel_norm(self, x: Tensor, bias: Tensor | None, gain: Tensor) -> Tensor:
        """The VAE's norm and SiLU over [height, width, channels], after the last convolution's bias."""
        biased = x.float() if bias is None else x.float() + bias
        return functional.silu(functional.normalize(biased, dim=-1) * gain).to(x.dtype)

    def pixel_sum(self, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        return (x.float() + bias + skip).to(x.dtype)

    def interleave(self, phases: Tensor, bias: Tensor, skip: Tensor, sources: Tensor) -> Tensor:
        """Double an image. Pixel (2y + i, 2x + j) is phase (i, j) at (y + i, x + j), plus channels of `skip`.

        `phases` is [height + 1, width + 1, 4 * channels], and `sources` [2, 2, channels] picks from `skip`.
        """
        height, width, _ = skip.shape
        phases = phases.unflatten(2, (2, 2, -1))
        out = skip.new_empty(height, 2, width, 2, len(bias))
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            phase = phases[i : i + height, j : j + width, i, j]
            out[:, i, :, j] = phase.float() + bias + skip.index_select(2, sources[i, j])
        return out.view(2 * height, 2 * width, -1)

    def _lane_product(self, x: Operand, matrix: Operand, pack: Pack, span: slice) -> Tensor:
        return self.adapt(self.product(x, matrix, span), x, pack.lane_at(span).update(matrix), span)

    def _by_lane(self, pack: Pack, columns: int, lane: Callable[[slice], Tensor]) -> Tensor:
        out = pack.rotation.new_zeros(pack.rows, columns, dtype=self.dtype)
        for span in pack.spans:
            out[span] = lane(span)
        return out


def _causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """The queries are the last of the keys."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def _pairs(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))
