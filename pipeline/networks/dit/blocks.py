"""The stack of blocks that diffusion transformers share: attention and an MLP, each modulated by the time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from inkmill.pipeline.device.timeline import Moment
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Streams
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Pack
from inkmill.pipeline.kernels.self_check import BlockShape


class Block(NamedTuple):
    """One layer's weights, for each stream. If `up` makes twice what `down` reads, the MLP is SwiGLU."""

    qkv: Streams
    gains: Tensor  # [streams, 2, head_dim], for queries and keys
    out: Streams
    up: Streams
    down: Streams

    @property
    def products(self) -> tuple[Streams, ...]:
        return self.qkv, self.out, self.up, self.down

    @property
    def shape(self) -> BlockShape:
        width, hidden = self.down[0].data.shape
        gated = len(self.up[0].data) == 2 * hidden
        return BlockShape(width, hidden, gated, len(self.qkv), biased=self.qkv[0].bias is not None)


class Modulation(NamedTuple):
    """The timestep's shifts, scales and gates for each block of rows in one layer, [blocks, width] each."""

    attention_shift: Tensor | None
    attention_scale: Tensor
    attention_gate: Tensor
    mlp_shift: Tensor | None
    mlp_scale: Tensor
    mlp_gate: Tensor


Modulator = Callable[[int], Modulation]  # It gives a layer's modulation, from the layer's index.


class Blocks:
    """Runs a pack of lanes through the layers on one device. `ShardedBlocks` does the same on several."""

    def __init__(self, layers: Sequence[Block], kernels: Kernels) -> None:
        self.layers = layers
        self.kernels = kernels
        self.shape = layers[0].shape

    def pack(self, lanes: Sequence[Lane]) -> Pack:
        return self.kernels.pack(lanes)

    def gather(self, pack: Pack, embeddings: Sequence[Tensor]) -> Tensor:
        """The residual stream, [rows, width], from each lane's rows."""
        x = pack.rotation.new_zeros(pack.rows, self.shape.width, dtype=self.kernels.dtype)
        for span, rows in zip(pack.spans, embeddings, strict=True):
            x[span] = rows
        return x

    def whole(self, own: Tensor, rows: int) -> Tensor:
        """All of a lane's `rows`, from those that this device holds."""
        return own

    def advance(self, x: Tensor, modulator: Modulator, pack: Pack) -> Moment:
        """Take `x` through every layer in place. Gives the moment at which a quarter of the work is left."""
        most = len(self.layers) * 3 // 4
        self.through(x, modulator, pack, range(most))
        nearly_done = Moment(x.device)
        self.through(x, modulator, pack, range(most, len(self.layers)))
        return nearly_done

    def through(self, x: Tensor, modulator: Modulator, pack: Pack, layers: range) -> None:
        for _ in self.run(x, modulator, pack, layers):
            pass

    def run(self, x: Tensor, modulator: Modulator, pack: Pack, layers: range) -> Iterator[Tensor]:
        """Take `x` through `layers` in place, yielding each one's queries, keys and values on the way."""
        kernels = self.kernels
        activate = kernels.swiglu if self.shape.gated else kernels.gelu
        for index in layers:
            layer = self.layers[index]
            time = modulator(index)
            normed = kernels.modulate(
                x, time.attention_scale, time.attention_shift, pack, layer.qkv[0].format
            )
            qkv = self._to_heads(kernels.qkv(normed, layer.qkv, layer.gains, pack), pack)
            yield qkv
            attended = kernels.operand(self._attend(qkv, pack, index), layer.out[0].format)
            kernels.accumulate(x, attended, layer.out, time.attention_gate, pack)
            normed = kernels.modulate(x, time.mlp_scale, time.mlp_shift, pack, layer.up[0].format)
            hidden = kernels.operand(activate(normed, layer.up, pack), layer.down[0].format)
            kernels.accumulate(x, hidden, layer.down, time.mlp_gate, pack)

    def keys_and_values(self, x: Tensor, modulator: Modulator, pack: Pack) -> tuple[Tensor, Tensor]:
        """Every layer's keys and values for a pack of one lane, to serve as other lanes' prefix."""
        depth = len(self.layers)
        rows, width = self._attended_shape(pack)
        keys, values = (x.new_empty(depth, rows, width) for _ in range(2))
        passing = self.run(x, modulator, pack, range(depth))
        for index, qkv in zip(range(depth), passing, strict=False):  # It stops short of the last layer's MLP.
            _, keys[index], values[index] = self.kernels.split(qkv[:rows])
        return keys, values

    def compress(self, kv: KvTensor) -> KvTensor:
        """A prefix's keys or values in fp8, with a scale for each token and head."""
        heads = self.kernels.operand(kv.data.view(-1, self.kernels.head_dim), Format.FP8)
        assert heads.scale is not None
        return KvTensor(heads.data.view_as(kv.data), heads.scale.view(*kv.data.shape[:2], -1))

    def _attended_shape(self, pack: Pack) -> tuple[int, int]:
        """The shape of the keys that this device keeps, for a pack of one lane."""
        return pack.lanes[0].rows, self.shape.width

    def _to_heads(self, qkv: Tensor, pack: Pack) -> Tensor:
        """Several devices exchange rows for heads here. A single device already has all of both."""
        return qkv

    def _attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        head_dim = self.kernels.head_dim
        for kv, room in pack.expanded.items():
            assert kv.scale is not None
            data = kv.data[layer].view(-1, head_dim)
            self.kernels.expand(data, kv.scale[layer].flatten(), room.data.view(-1, head_dim))
        return self.kernels.attend(qkv, pack, layer)
