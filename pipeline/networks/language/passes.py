"""The ways through the decoder: many rows of one text at once, or the next rows of many."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from inkmill.pipeline.kernels.decode.plain import Attention, DecodeKernels, Linear
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import Pack, Places
from inkmill.pipeline.networks.language.decoder import Projection


@dataclass(frozen=True)
class PackedPass(ABC):
    """Rows are [rows, width], and go through the packed kernels, which have every number format."""

    kernels: Kernels
    pack: Pack
    ones: Tensor  # [width], because those kernels gate every product that they add

    def attend(self, x: Tensor, qkv: Projection, head_gains: Tensor | None, layer: int) -> Tensor:
        gains = None if head_gains is None else head_gains[None]
        rotated = self.kernels.qkv(self.normed(x, qkv), [qkv.matrix], gains, self.pack)
        return self._mix(rotated, layer)

    def swiglu(self, x: Tensor, gate_up: Projection) -> Tensor:
        return self.kernels.swiglu(self.normed(x, gate_up), [gate_up.matrix], self.pack)

    def add(self, total: Tensor, x: Tensor, matrix: Operand) -> Tensor:
        # A stride is compiled in, and `expand` would give a lone block another.
        gate = self.ones.as_strided((len(self.pack.table), len(self.ones)), (0, 1))
        self.kernels.accumulate(total, self.kernels.operand(x, matrix.format), [matrix], gate, self.pack)
        return total

    def normed(self, x: Tensor, projection: Projection) -> Operand:
        assert projection.gain is not None
        return self.kernels.rms_norm(x, projection.gain, self.pack, projection.matrix.format)

    @abstractmethod
    def _mix(self, qkv: Tensor, layer: int) -> Tensor:
        """Keep the rows' keys and values, and attend."""


@dataclass(frozen=True)
class Attending(PackedPass):
    """Rows that see their lanes' prefixes, and that nothing later will see."""

    def _mix(self, qkv: Tensor, layer: int) -> Tensor:
        return self.kernels.attend(qkv, self.pack, layer)


@dataclass(frozen=True)
class Prefill(Attending):
    """The rows of one text, which leave their keys and values here."""

    keys: Tensor  # [layers, rows, key width]
    values: Tensor

    def _mix(self, qkv: Tensor, layer: int) -> Tensor:
        _, self.keys[layer], self.values[layer] = self.kernels.split(qkv[: self.keys.shape[1]])
        return super()._mix(qkv, layer)


@dataclass(frozen=True)
class NextTokens(PackedPass):
    """One row of each of a few texts, which is appended to that text's cache."""

    places: Places

    def _mix(self, qkv: Tensor, layer: int) -> Tensor:
        return self.kernels.attend_cached(qkv, self.places, layer)


@dataclass(frozen=True)
class DecodePass:
    """Rows are [sequences, time, width], and go through the decode kernels alone. The layers are folded."""

    kernels: DecodeKernels
    attention: Attention
    places: Places
    offset: int  # from each sequence's position to its first row

    def attend(self, x: Tensor, qkv: Projection, head_gains: Tensor | None, layer: int) -> Tensor:
        rows = self.kernels.linear(x, Linear(qkv.matrix.data, norm_eps=self.attention.eps))
        return self.kernels.attend(rows, self.attention, head_gains, self.places, layer, self.offset)

    def swiglu(self, x: Tensor, gate_up: Projection) -> Tensor:
        layer = Linear(gate_up.matrix.data, norm_eps=self.attention.eps, activation="swiglu")
        return self.kernels.linear(x, layer)

    def add(self, total: Tensor, x: Tensor, matrix: Operand) -> Tensor:
        return self.kernels.linear(x, Linear(matrix.data), residual=total)
