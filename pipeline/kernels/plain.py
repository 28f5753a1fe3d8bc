"""Each operation in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.experts import Experts
from inkmill.pipeline.kernels.formats import Format, rotation_group
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Operand, Streams
from inkmill.pipeline.kernels.pack import KvTensor, Pack
from inkmill.pipeline.weights.rotation import hadamard


class PlainKernels(Kernels):
    """A CPU library's rounding depends on a tensor's size, so each operation takes one lane at a time."""

    name = "plain"
    block_rows = 16  # It keeps each lane's start aligned.

    @cached_property
    def experts(self) -> Experts:  # type: ignore[override]
        return Experts(self.product, self.dtype, self.eps)

    def replays(self, pack: Pack) -> bool:
        return False

    def check_products(self, matrices: Sequence[Operand], most_rows: int) -> None:
        """There is nothing to check, because no two lanes ever share a product."""

    def operand(self, x: Tensor, form: Format) -> Operand:
        if form.dtype is None:
            return Operand(x)
        values = x.float()
        if form is Format.INT8:
            group = rotation_group(x.shape[1])
            # In fp64 the sums are exact, so their order, which may follow the row count, cannot show.
            values = (x.double().unflatten(1, (-1, group)) @ hadamard(group).to(x.device).double()).flatten(1)
            values = values.float()
        scale = values.abs().amax(dim=1).clamp(min=1e-12) / form.largest
        values = (values / scale[:, None]).clamp(-form.largest, form.largest)
        if form is Format.INT8:
            values = values.round()
        return Operand(values.to(form.dtype), scale)

    def expand(self, data: Tensor, scale: Tensor, out: Tensor) -> None:
        out.copy_(data.float() * scale[:, None])

    def product(self, x: Operand, matrix: Operand, rows: slice = slice(None)) -> Tensor:
        if x.scale is None or matrix.scale is None:
            return functional.linear(x.data[rows], matrix.data, matrix.bias)
        y = functional.linear(x.data[rows].float(), matrix.data.float()) * x.scale[rows, None] * matrix.scale
        if matrix.bias is not None:
            y += matrix.bias
        return y.to(self.dtype)

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        normed = functional.layer_norm(x.float(), x.shape[1:], eps=self.eps) * scale
        if shift is not None:
            normed += shift
        return normed.to(self.dtype)

    def modulate(self, x: Tensor, scale: Tensor, shift: Tensor | None, pack: Pack, form: Format) -> Operand:
        def lane(span: slice) -> Tensor:
            block = span.start // pack.block_rows
            return self.layer_norm(x[span], scale[block], None if shift is None else shift[block])

        return self.operand(self._by_lane(pack, x.shape[1], lane), form)

    def rms_norm(self, x: Tensor, gain: Tensor, pack: Pack, form: Format) -> Operand:
        def lane(span: slice) -> Tensor:
            return functional.rms_norm(x[span].float(), x.shape[1:], gain, self.eps)

        return self.operand(self._by_lane(pack, x.shape[1], lane), form)

    def qkv(self, x: Operand, matrices: Streams, gains: Tensor | None, pack: Pack) -> Tensor:
        def lane(span: slice) -> Tensor:
            qkv = self._lane_product(x, matrices, pack, span).float()
            for index, side in enumerate(self.split(qkv)[:2]):
                heads = side.unflatten(1, (-1, self.head_dim))
                gain = None if gains is None else gains[pack.lane_at(span).stream, index]
                if gain is not None and not self.late_gains:
                    heads = functional.rms_norm(heads, gain.shape, gain, self.eps)
                heads = torch.view_as_real(_pairs(heads) * _pairs(pack.rotation[span, None])).flatten(2)
                if gain is not None and self.late_gains:
                    heads = functional.rms_norm(heads, gain.shape, gain, self.eps)
                side.copy_(heads.flatten(1))
            return qkv

        return self._by_lane(pack, len(matrices[0].data), lane)

    def attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        queries, keys, values = self.split(qkv)

        def heads(x: Tensor) -> Tensor:
            """[heads of keys, the heads of queries that share each, rows, head_dim]"""
            grouped = x.view(len(x), keys.shape[1] // self.head_dim, -1, self.head_dim)
            return grouped.permute(1, 2, 0, 3).expand(-1, self.shared_heads, -1, -1)

        def stored(kv: KvTensor) -> Tensor:
            data = pack.readable(kv).data
            return data[layer % len(data)]

        def lane(span: slice) -> Tensor:
            own = pack.lane_at(span)
            seen = [*pack.peers(span), span]
            query = queries[span]
            key = torch.cat([stored(part.keys) for part in own.prefix] + [keys[rows] for rows in seen])
            value = torch.cat([stored(part.values) for part in own.prefix] + [values[rows] for rows in seen])
            mask = _causal_mask(len(query), len(key), qkv.device) if own.causal else None
            attended = functional.scaled_dot_product_attention(heads(query), heads(key), heads(value), mask)
            return attended.permute(2, 0, 1, 3).flatten(1)

        return self._by_lane(pack, queries.shape[1], lane)

    def swiglu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        def lane(span: slice) -> Tensor:
            gate, up = self._lane_product(x, matrices, pack, span).float().chunk(2, dim=1)
            return functional.silu(gate) * up

        return self._by_lane(pack, len(matrices[0].data) // 2, lane)

    def gelu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        def lane(span: slice) -> Tensor:
            return functional.gelu(self._lane_product(x, matrices, pack, span).float(), approximate="tanh")

        return self._by_lane(pack, len(matrices[0].data), lane)

    def accumulate(self, total: Tensor, x: Operand, matrices: Streams, gate: Tensor, pack: Pack) -> None:
        for span in pack.spans:
            total[span] += gate[span.start // pack.block_rows] * self._lane_product(x, matrices, pack, span)

    def pixel_norm(self, x: Tensor, bias: Tensor | None, gain: Tensor) -> Tensor:
        biased = x.float() if bias is None else x.float() + bias
        return functional.silu(functional.normalize(biased, dim=-1) * gain).to(x.dtype)

    def pixel_sum(self, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        return (x.float() + bias + skip).to(x.dtype)

    def pixel_moments(self, x: Tensor) -> Tensor:
        variance, mean = (each.double() for each in torch.var_mean(x.float(), dim=(0, 1), correction=0))
        return torch.stack([mean, variance + mean**2])

    def pixel_silu(self, x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> None:
        out.copy_(functional.silu(x * scale + shift))

    def interleave(self, phases: Tensor, bias: Tensor, skip: Tensor | None, sources: Tensor | None) -> Tensor:
        height = phases.shape[0] - 1
        width = phases.shape[1] - 1
        phases = phases.unflatten(2, (2, 2, -1))
        out = phases.new_empty(height, 2, width, 2, len(bias))
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            total = phases[i : i + height, j : j + width, i, j].float() + bias
            if skip is not None and sources is not None:
                total += skip.index_select(2, sources[i, j])
            out[:, i, :, j] = total
        return out.view(2 * height, 2 * width, -1)

    def _lane_product(self, x: Operand, matrices: Streams, pack: Pack, span: slice) -> Tensor:
        lane = pack.lane_at(span)
        matrix = matrices[lane.stream]
        return self.adapt(self.product(x, matrix, span), x, lane.update(matrix), span)

    def _by_lane(self, pack: Pack, columns: int, lane: Callable[[slice], Tensor]) -> Tensor:
        out = pack.rotation.new_zeros(pack.rows, columns, dtype=self.dtype)
        for span in pack.spans:
            out[span] = lane(span)
        return out


def _causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """A causal mask in which the queries stand at the last of the keys' positions."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def _pairs(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))
