"""The two-stream transformer. Pictures and text have their own weights, and all rows attend together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.diffusion.denoiser import Move, Pass
from inkmill.pipeline.diffusion.parts import Parts
from inkmill.pipeline.families.qwen_image.config import BLOCKS, STREAMS, TransformerConfig, matrix_layouts
from inkmill.pipeline.families.qwen_image.modulation import Modulations, Table
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.kernels.pack import Lane, Pack
from inkmill.pipeline.networks.dit.blocks import Block, Modulation
from inkmill.pipeline.networks.dit.positions import Positions
from inkmill.pipeline.networks.matrices import linear

_EPS = 1e-6
_NORMS = (("norm_q", "norm_k"), ("norm_added_q", "norm_added_k"))  # of each stream


class Context(NamedTuple):
    """Rows that a target attends to. They enter every pass the same, but change on the way through it."""

    lane: Lane
    embeddings: Tensor
    table: Table | None = None  # if their modulation does not follow the step


@dataclass(frozen=True, eq=False)
class Branch:
    target: Lane
    contexts: Sequence[Context]  # any references, and then the text
    tables: Sequence[Table]  # for each step


class _Slot(NamedTuple):
    """Where one of a pack's lanes comes from."""

    move: int
    context: Context | None  # The target has none.


class Transformer:
    """Takes each job's picture, references and text through the blocks together."""

    def __init__(self, config: TransformerConfig, parts: Parts) -> None:
        self.config = config
        self.loader = parts.transformer(config.attention_head_dim, config.width, _EPS)
        self.kernels = self.loader.kernels
        self.positions = Positions(config.axes_dims_rope, parts.device)
        self._layouts = matrix_layouts(config)
        self._image_in, self._text_in, self._image_out = (
            self.loader.small(name, self._layouts[name], biased=True)
            for name in ("image_in", "text_in", "image_out")
        )
        self._text_gain = self.loader.vector("txt_norm.weight", config.joint_attention_dim).float()
        self.modulations = Modulations(config, self._layouts, self.loader, self.positions, parts.cache)
        layers = [self._block(index) for index in range(config.num_layers)]
        self.loader.weights.finish()
        self.blocks = parts.blocks(layers, self.kernels)
        self._last: tuple[list[Branch], list[_Slot], Pack] | None = None

    def _block(self, index: int) -> Block:
        at = f"{BLOCKS}.{index}"
        self.modulations.load_layer(index)
        products = []
        for product in ("qkv", "out", "up", "down"):
            names = (f"{at}.{stream}.{product}" for stream in STREAMS)
            products.append(self.loader.streams({name: self._layouts[name] for name in names}, biased=True))
        head_dim = self.config.attention_head_dim
        gains = [self.loader.vector(f"{at}.attn.{norm}.weight", head_dim) for pair in _NORMS for norm in pair]
        qkv, out, up, down = products
        return Block(qkv, torch.stack(gains).float().view(len(STREAMS), 2, head_dim), out, up, down)

    def embed_text(self, states: Tensor, adapter: Adapter | None) -> Tensor:
        normed = functional.rms_norm(states.float(), states.shape[1:], self._text_gain, _EPS)
        return linear(normed.to(self.kernels.dtype), self._text_in, adapter)

    def embed_image(self, latents: Tensor, adapter: Adapter | None) -> Tensor:
        return linear(latents.to(self.kernels.dtype), self._image_in, adapter)

    def advance(self, moves: Sequence[Move[Branch]]) -> Pass:
        branches = [move.branch for move in moves]
        if self._last is None or self._last[0] != branches:
            self._last = branches, *self._lay_out(branches)
        _, slots, pack = self._last

        embeddings = []
        tables = []
        for slot, lane in zip(slots, pack.lanes, strict=True):
            branch, latents, step = moves[slot.move]
            context = slot.context
            embeddings.append(context.embeddings if context else self.embed_image(latents, lane.adapter))
            table = context.table if context and context.table else branch.tables[step]
            tables.append(table.blocks[lane.stream])
        by_lane = torch.stack(tables, dim=1).float()  # [layers, lanes, MODULATION_ROWS, width]
        by_lane[:, :, 1::3] += 1  # the two scales

        def modulator(layer: int) -> Modulation:
            return Modulation(*by_lane[layer].index_select(0, pack.block_lanes).unbind(1))

        x = self.blocks.gather(pack, embeddings)
        nearly_done = self.blocks.advance(x, modulator, pack)
        return Pass(
            [x[span] for slot, span in zip(slots, pack.spans, strict=True) if not slot.context], nearly_done
        )

    def read_out(self, branch: Branch, hidden: Tensor, step: int) -> Tensor:
        scale, shift = branch.tables[step].output.float()
        normed = self.kernels.layer_norm(hidden, scale + 1, shift)
        velocity = linear(normed, self._image_out, branch.target.adapter).float()
        return self.blocks.whole(velocity, branch.target.rows)

    def forget(self) -> None:
        self._last = None

    def _lay_out(self, branches: Sequence[Branch]) -> tuple[list[_Slot], Pack]:
        """Among branches that share an adapter, the pictures come first and the texts last.

        Then one launch serves both streams, and its short blocks fill the gaps that the whole ones leave.
        """
        slots: list[_Slot] = []
        for _, sharing in groupby(enumerate(branches), key=lambda numbered: numbered[1].target.adapter):
            unsorted = [
                _Slot(index, context) for index, branch in sharing for context in (None, *branch.contexts)
            ]
            slots += sorted(unsorted, key=lambda slot: slot.context.lane.stream if slot.context else 0)
        lanes = (slot.context.lane if slot.context else branches[slot.move].target for slot in slots)
        return slots, self.blocks.pack(
            [replace(lane, group=slot.move) for lane, slot in zip(lanes, slots, strict=True)]
        )
