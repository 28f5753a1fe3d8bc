"""The single-stream transformer. The prefix passes through it once; each step runs the targets' rows only."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.families.qwen_image_21.config import TransformerConfig
from inkmill.pipeline.families.qwen_image_21.layouts import BLOCKS, TIME_CHANNELS, Layout, matrix_layouts
from inkmill.pipeline.kernels.formats import Fp8Choice
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.operands import Adapter, Operand, Update
from inkmill.pipeline.kernels.pack import Lane, Pack, Plane, Segment, lay_out
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.timeline import upload
from inkmill.pipeline.weights.stored import Weights

_THETA = 10_000


class Modulation(NamedTuple):
    """What the time does to each block of rows, [blocks, width] each. One serves all layers."""

    attention_scale: Tensor
    attention_gate: Tensor
    mlp_scale: Tensor
    mlp_gate: Tensor
    output_scale: Tensor


@dataclass(frozen=True)
class Layer:
    qkv: Operand
    gains: Tensor  # [2, head_dim], for queries and keys
    out: Operand
    gate_up: Operand
    down: Operand


class Transformer:
    def __init__(
        self, config: TransformerConfig, weights: Weights, kernels: PlainKernels, fp8: Fp8Choice | None = None
    ) -> None:
        self.config, self.kernels = config, kernels
        layouts = matrix_layouts(config)
        self.matrices = {name: self._load(weights, name, layout, fp8) for name, layout in layouts.items()}
        self.text_gain = weights.take("txt_in.text_norm.weight", config.context_in_dim).float() + 1
        self.layers = [self._layer(weights, f"{BLOCKS}.{index}") for index in range(config.num_layers)]
        weights.finish()

        self.device, self.dtype = self.text_gain.device, kernels.dtype
        self._prefills = Graphs(kernels, self._keys_and_values)
        half = TIME_CHANNELS // 2
        self._time_frequencies = torch.exp(-math.log(_THETA) * torch.arange(half) / half).to(self.device)
        self._axis_frequencies = [
            (1 / _THETA ** (torch.arange(0, dim, 2) / dim)).to(self.device) for dim in config.axes_dims_rope
        ]

    def _load(self, weights: Weights, name: str, layout: Layout, fp8: Fp8Choice | None) -> Operand:
        parts = [
            weights.take(f"{part}.weight", columns, layout.inner) for part, columns in layout.parts.items()
        ]
        if not name.startswith(BLOCKS):
            return Operand(torch.cat(parts), name=name)
        return self.kernels.matrix(torch.cat(parts), bool(fp8 and fp8.allows(*layout.parts)))._replace(
            name=name
        )

    def _layer(self, weights: Weights, at: str) -> Layer:
        gains = [
            weights.take(f"{at}.attn.norm_{side}.weight", self.config.attention_head_dim) for side in "qk"
        ]
        qkv, out, gate_up, down = (
            self.matrices[f"{at}.{name}"] for name in ("qkv", "out", "gate_up", "down")
        )
        return Layer(qkv, torch.stack(gains).float(), out, gate_up, down)

    def place(self, adapter: Adapter) -> Adapter:
        """Bring an adapter from the host, in the form that each of its products reads."""

        def placed(name: str, update: Update) -> Update:
            down, up = upload(update.down.data, self.device), upload(update.up, self.device)
            up = self.kernels.matrix(up, fp8=False).data if name.startswith(BLOCKS) else up
            return Update(self.kernels.operand(down, self.matrices[name].fp8), up)

        return Adapter(
            adapter.digest, {name: placed(name, update) for name, update in adapter.updates.items()}
        )

    def _linear(self, x: Tensor, name: str, adapter: Adapter | None) -> Tensor:
        """A small product outside the layers. cuBLAS splits these by row count, so images never share one."""
        update = adapter.updates.get(name) if adapter else None
        return self.kernels.adapt(functional.linear(x, self.matrices[name].data), Operand(x), update)

    def modulation(self, timesteps: Tensor, adapter: Adapter | None = None) -> Tensor:
        """[steps, 5, width], in the order of `Modulation`, for timesteps from 0 to 1000."""
        # The model was trained with this rounding: to its own precision first, and again after the division.
        angles = (1000 * (timesteps.to(self.dtype) / 1000).float())[:, None] * self._time_frequencies
        time = torch.cat([angles.cos(), angles.sin()], dim=1).to(self.dtype)
        time = self._linear(functional.silu(self._linear(time, "time_in", adapter)), "time_out", adapter)
        rows: Tensor = (
            self._linear(functional.silu(time), "modulation", adapter).float().unflatten(1, (5, -1))
        )
        rows[:, 0::2] += 1
        rows[:, 1::2].tanh_()
        return rows

    def text_rotation(self, position: int, tokens: int) -> Tensor:
        """Text advances along all three axes."""
        return self._rotation([torch.arange(position, position + tokens, device=self.device)] * 3)

    def image_rotation(self, position: int, size: Size) -> Tensor:
        """An image stands still on the first axis, and is centred on the other two."""
        sides = [torch.arange(side, device=self.device) - (side - side // 2) for side in size.grid]
        rows, columns = (axis.flatten() for axis in torch.meshgrid(*sides, indexing="ij"))
        return self._rotation([torch.full_like(rows, position), rows, columns])

    def _rotation(self, axes: Sequence[Tensor]) -> Tensor:
        pairs = zip(axes, self._axis_frequencies, strict=True)
        angles = torch.cat([axis[:, None] * frequencies for axis, frequencies in pairs], dim=1)
        return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)

    def embed_text(self, states: Tensor, adapter: Adapter | None) -> Tensor:
        normed = functional.rms_norm(states.float(), states.shape[1:], self.text_gain, self.config.eps)
        hidden = functional.gelu(self._linear(normed.to(self.dtype), "text_in", adapter), approximate="tanh")
        return self._linear(hidden, "text_out", adapter)

    def embed_image(self, latents: Tensor, adapter: Adapter | None) -> Tensor:
        return self._linear(latents.to(self.dtype), "image_in", adapter)

    def pack(self, lanes: Sequence[Lane]) -> Pack:
        return lay_out(lanes, self.kernels.block_rows, self.dtype, self.kernels.address)

    def gather(self, pack: Pack, embeddings: Sequence[Tensor]) -> Tensor:
        """The residual stream, [rows, width]."""
        x = torch.zeros(pack.rows, self.config.width, dtype=self.dtype, device=self.device)
        for span, rows in zip(pack.spans, embeddings, strict=True):
            x[span] = rows
        return x

    def run(self, x: Tensor, modulation: Modulation, pack: Pack, layers: range) -> Iterator[Tensor]:
        """Take `x` through `layers` in place, yielding each one's queries, keys and values on the way."""
        kernels = self.kernels
        for index in layers:
            layer = self.layers[index]
            normed = kernels.modulate(x, modulation.attention_scale, pack, layer.qkv.fp8)
            qkv = self._to_heads(kernels.qkv(normed, layer.qkv, layer.gains, pack), pack)
            yield qkv
            attended = kernels.operand(self._attend(qkv, pack, index), layer.out.fp8)
            kernels.accumulate(x, attended, layer.out, modulation.attention_gate, pack)
            normed = kernels.modulate(x, modulation.mlp_scale, pack, layer.gate_up.fp8)
            hidden = kernels.operand(kernels.swiglu(normed, layer.gate_up, pack), layer.down.fp8)
            kernels.accumulate(x, hidden, layer.down, modulation.mlp_gate, pack)

    def advance(self, x: Tensor, modulation: Modulation, pack: Pack, layers: range) -> None:
        for _ in self.run(x, modulation, pack, layers):
            pass

    def read_out(self, x: Tensor, modulation: Modulation, pack: Pack) -> list[Tensor]:
        """Each lane's velocity."""
        normed = self.kernels.modulate(x, modulation.output_scale, pack, fp8=False).data
        lanes = zip(pack.spans, pack.lanes, strict=True)
        return [self._linear(normed[span], "image_out", lane.adapter).float() for span, lane in lanes]

    def prefill(self, embeddings: Tensor, lane: Lane) -> Segment:
        """The keys and values of one stretch of prefix. Modulated at t = 0, they serve every step."""
        keys, values = self._prefills(*self._at_rest(embeddings, lane))
        return Segment(Plane(keys), Plane(values))

    def record_graphs(self) -> None:
        """For the prefill of one block, which holds most prompts."""
        self._prefills.record(*self.blank_pass(self.kernels.block_rows))

    def blank_pass(self, rows: int) -> tuple[Pack, Tensor, Tensor]:
        """A pack, a residual stream and a modulation, on which to record a graph."""
        return self._at_rest(torch.zeros(1, device=self.device), Lane(self.text_rotation(0, rows), prefix=()))

    def _at_rest(self, embeddings: Tensor, lane: Lane) -> tuple[Pack, Tensor, Tensor]:
        pack = self.pack([lane])
        modulation = self.modulation(torch.zeros(1, device=self.device), lane.adapter)[0]
        return pack, self.gather(pack, [embeddings]), pack.per_block([modulation])

    def _keys_and_values(self, pack: Pack, x: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
        depth, (rows, width) = len(self.layers), self._attended_shape(pack)
        keys, values = (x.new_empty(depth, rows, width) for _ in range(2))
        passing = self.run(x, Modulation(*modulation.unbind(1)), pack, range(depth))
        for index, qkv in zip(range(depth), passing, strict=False):  # stops short of the last layer's MLP
            _, keys[index], values[index] = self.kernels.split(qkv[:rows])
        return keys, values

    def compress(self, plane: Plane) -> Plane:
        """To fp8, with a scale for each token and head."""
        data, scale, _ = self.kernels.operand(plane.data.view(-1, self.config.attention_head_dim), fp8=True)
        assert scale is not None
        return Plane(data.view_as(plane.data), scale.view(*plane.data.shape[:2], -1))

    def _attended_shape(self, pack: Pack) -> tuple[int, int]:
        """Of the keys that this device keeps, for a pack of one lane."""
        return pack.lanes[0].rows, self.config.width

    def _to_heads(self, qkv: Tensor, pack: Pack) -> Tensor:
        """One device has every row and every head already."""
        return qkv

    def _attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        head_dim = self.config.attention_head_dim
        for plane, room in pack.expanded.items():
            assert plane.scale is not None
            data, out = plane.data[layer].view(-1, head_dim), room.data.view(-1, head_dim)
            self.kernels.expand(data, plane.scale[layer].flatten(), out)
        return self.kernels.attend(qkv, pack, layer)
