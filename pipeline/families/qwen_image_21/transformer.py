"""The single-stream transformer. The prefix passes through it once; each step runs the targets' rows only."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.timeline import Moment
from inkmill.pipeline.diffusion.denoiser import Pass
from inkmill.pipeline.diffusion.parts import Parts
from inkmill.pipeline.families.qwen_image_21.config import BLOCKS, TransformerConfig, matrix_layouts
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Pack, Segment
from inkmill.pipeline.networks.dit.blocks import Block, Modulation, Modulator
from inkmill.pipeline.networks.dit.positions import Positions
from inkmill.pipeline.networks.matrices import linear

_GRAPH_ROWS = 2048  # Above this, launches take a small part of a step's time.
_OUTPUT_SCALE = 4  # A modulation's rows are the attention's scale and gate, the MLP's, and then this one.


class Transformer:
    """One modulation, of [5, width] for each timestep, serves all its layers."""

    def __init__(self, config: TransformerConfig, parts: Parts) -> None:
        self.config = config
        self.loader = parts.transformer(config.attention_head_dim, config.width, config.eps)
        self._layouts = matrix_layouts(config)
        self._matrices = {
            name: self.loader.small(name, layout)
            for name, layout in self._layouts.items()
            if not name.startswith(BLOCKS)
        }
        self._text_gain = self.loader.vector("txt_in.text_norm.weight", config.context_in_dim).float() + 1
        layers = [self._block(f"{BLOCKS}.{index}") for index in range(config.num_layers)]
        self.loader.weights.finish()

        self.kernels = self.loader.kernels
        self.blocks = parts.blocks(layers, self.kernels)
        self.positions = Positions(config.axes_dims_rope, parts.device)
        self._device = parts.device
        self._prefills = Graphs(self.kernels, self._prefill)
        self._steps = Graphs(self.kernels, self._step)
        self._last: tuple[Sequence[Lane], Pack] | None = None

    def _block(self, at: str) -> Block:
        names = (f"{at}.{product}" for product in ("qkv", "out", "gate_up", "down"))
        qkv, out, gate_up, down = (self.loader.streams({name: self._layouts[name]}) for name in names)
        gains = [
            self.loader.vector(f"{at}.attn.norm_{side}.weight", self.config.attention_head_dim)
            for side in "qk"
        ]
        return Block(qkv, torch.stack(gains).float()[None], out, gate_up, down)

    def record_graphs(self) -> None:
        """Record graphs for small steps, and for prefills of up to one block, which holds most prompts."""
        block = self.kernels.block_rows
        for rows in range(_GRAPH_ROWS, 0, -block):
            self._steps.record(*self._blank_pass(rows))
        for rows in (block, block // 2):
            self._prefills.record(*self._blank_pass(rows))

    def modulation(self, timesteps: Tensor, adapter: Adapter | None = None) -> Tensor:
        """The modulation of each timestep from 0 to 1000, as [steps, 5, width]."""
        time = self._linear(self.positions.time(timesteps, self.kernels.dtype), "time_in", adapter)
        time = self._linear(functional.silu(time), "time_out", adapter)
        rows: Tensor = (
            self._linear(functional.silu(time), "modulation", adapter).float().unflatten(1, (5, -1))
        )
        rows[:, 0::2] += 1
        rows[:, 1::2].tanh_()
        return rows

    def embed_text(self, states: Tensor, adapter: Adapter | None) -> Tensor:
        normed = functional.rms_norm(states.float(), states.shape[1:], self._text_gain, self.config.eps)
        hidden = self._linear(normed.to(self.kernels.dtype), "text_in", adapter)
        return self._linear(functional.gelu(hidden, approximate="tanh"), "text_out", adapter)

    def embed_image(self, latents: Tensor, adapter: Adapter | None) -> Tensor:
        return self._linear(latents.to(self.kernels.dtype), "image_in", adapter)

    def prefill(self, embeddings: Tensor, lane: Lane) -> Segment:
        """The keys and values of one stretch of prefix. Modulated at t = 0, they serve every step."""
        keys, values = self._prefills(*self._at_rest(embeddings, lane))
        return Segment(KvTensor(keys), KvTensor(values))

    def advance(
        self, lanes: Sequence[Lane], latents: Sequence[Tensor], modulations: Sequence[Tensor]
    ) -> Pass:
        if self._last is None or self._last[0] != lanes:
            self._last = lanes, self.blocks.pack(lanes)
        _, pack = self._last
        embeddings = [self.embed_image(rows, lane.adapter) for rows, lane in zip(latents, lanes, strict=True)]
        x = self.blocks.gather(pack, embeddings)
        modulation = pack.per_block(modulations)
        if self._steps.covers(pack):
            nearly_done = Moment(self._device)
            (x,) = self._steps(pack, x, modulation)
        else:
            nearly_done = self.blocks.advance(x, _in_every_layer(modulation), pack)
        return Pass([x[span] for span in pack.spans], nearly_done)

    def read_out(self, hidden: Tensor, modulation: Tensor, lane: Lane) -> Tensor:
        normed = self.kernels.layer_norm(hidden, modulation[_OUTPUT_SCALE], None)
        return self.blocks.whole(self._linear(normed, "image_out", lane.adapter).float(), lane.rows)

    def forget(self) -> None:
        """Let go of the last step's prefixes."""
        self._last = None

    def _linear(self, x: Tensor, name: str, adapter: Adapter | None) -> Tensor:
        return linear(x, self._matrices[name], adapter)

    def _blank_pass(self, rows: int) -> tuple[Pack, Tensor, Tensor]:
        """A pack, a residual stream and a modulation, on which to record a graph."""
        return self._at_rest(torch.zeros(1, device=self._device), Lane(self.positions.text(0, rows)))

    def _at_rest(self, embeddings: Tensor, lane: Lane) -> tuple[Pack, Tensor, Tensor]:
        pack = self.blocks.pack([lane])
        modulation = self.modulation(torch.zeros(1, device=self._device), lane.adapter)[0]
        return pack, self.blocks.gather(pack, [embeddings]), pack.per_block([modulation])

    def _prefill(self, pack: Pack, x: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
        return self.blocks.keys_and_values(x, _in_every_layer(modulation), pack)

    def _step(self, pack: Pack, x: Tensor, modulation: Tensor) -> list[Tensor]:
        self.blocks.through(x, _in_every_layer(modulation), pack, range(self.config.num_layers))
        return [x]


def _in_every_layer(rows: Tensor) -> Modulator:
    attention_scale, attention_gate, mlp_scale, mlp_gate, _ = rows.unbind(1)
    modulation = Modulation(None, attention_scale, attention_gate, None, mlp_scale, mlp_gate)
    return lambda _layer: modulation
