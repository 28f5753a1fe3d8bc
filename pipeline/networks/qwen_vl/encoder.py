"""Qwen-VL's language model, run one stretch at a time so that earlier stretches can be kept."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.pack import Lane, Pack, Plane, Segment, joined
from inkmill.pipeline.networks.matrices import MatrixLoader
from inkmill.pipeline.networks.qwen_vl.config import EncoderConfig, ImageProcessor, Qwen3Config
from inkmill.pipeline.networks.qwen_vl.layers import language_prefix, load_layer
from inkmill.pipeline.networks.qwen_vl.vision import (
    Qwen3VisionTower,
    Qwen25VisionTower,
    VisionFeatures,
    VisionTower,
)
from inkmill.pipeline.timeline import upload

Piece = Sequence[int] | Tensor | VisionFeatures  # Tokens, on the host or on the device, or a picture.


@dataclass(frozen=True)
class Reading:
    """What later stretches need of one that has been read."""

    segment: Segment
    end_position: int

    @property
    def nbytes(self) -> int:
        return self.segment.nbytes


class Encoder:
    """Reads prompts and references for a picture model. With its head, it can also choose the next token."""

    def __init__(
        self,
        config: EncoderConfig,
        processor: ImageProcessor,
        loader: MatrixLoader,
        offload: bool = False,
        writes: bool = False,
    ) -> None:
        text = config.text_config
        weights = loader.weights
        device = loader.device
        self._device = device
        self._kernels = loader.kernels
        self._offloaded = offload
        self.tower: VisionTower
        if isinstance(config, Qwen3Config):
            self.tower = Qwen3VisionTower(config.vision_config, processor, weights, device)
        else:
            self.tower = Qwen25VisionTower(config.vision_config, processor, weights, device)
        layers = (load_layer(config, loader, index) for index in range(text.num_hidden_layers))
        self._layers = [layer.on_host() if offload else layer for layer in layers]

        prefix = language_prefix(config)
        table = (text.vocab_size, text.hidden_size)
        self._final_gain = loader.vector(f"{prefix}.norm.weight", text.hidden_size)
        self._words = weights.take(f"{prefix}.embed_tokens.weight", *table).to(device)
        self._head = self._words
        if writes and not config.tie_word_embeddings:
            self._head = weights.take("lm_head.weight", *table).to(device)
        weights.skip("lm_head.weight", *table, required=False)
        weights.finish()

        exponents = torch.arange(0, text.head_dim, 2) / text.head_dim
        self._frequencies = (1 / text.rope_theta**exponents).to(device)
        self._axes = _frequency_axes(config)
        self._key_width = text.key_width
        self._open_gate = torch.ones(text.hidden_size, device=device)
        self._graphs = Graphs(self._kernels, self._forward)

    def record_graphs(self, most_rows: int = 256) -> None:
        """`most_rows` should hold most prompts. A written token takes the least."""
        # Fetching offloaded layers takes far longer than launching them.
        if self._offloaded or self._device.type != "cuda":
            return
        for rows in range(most_rows, 0, -self._kernels.block_rows):
            pack = self._pack(_positions(0, [range(rows)]), earlier=())
            self._graphs.record(pack, self._words.new_zeros(rows, self._words.shape[1]))

    def read(
        self, pieces: Sequence[Piece], earlier: Sequence[Reading] = (), absorb: bool = False
    ) -> tuple[Tensor, Reading]:
        """Read text and pictures in one pass. Gives every token's state from before the final norm.

        With `absorb`, the reading holds the earlier ones too, and so stands for them all.
        """
        positions = _positions(earlier[-1].end_position if earlier else 0, pieces)
        pack = self._pack(positions, earlier)
        x = self._words.new_zeros(pack.rows, self._words.shape[1])
        deep = []
        start = 0
        for piece in pieces:
            embeddings = self._embed(piece)
            rows = x[start : start + len(embeddings)].copy_(embeddings)
            start += len(embeddings)
            if isinstance(piece, VisionFeatures) and piece.deep:
                deep.append((rows, piece.deep))
        x, keys, values = self._forward(pack, x, deep) if deep else self._graphs(pack, x)
        segments = [*(pack.lanes[0].prefix if absorb else ()), Segment(Plane(keys), Plane(values))]
        return x[:start], Reading(joined(segments), int(positions.max()) + 1)

    def final_norm(self, states: Tensor) -> Tensor:
        return functional.rms_norm(states, states.shape[1:], self._final_gain, self._kernels.eps)

    def likeliest(self, states: Tensor) -> Tensor:
        """The token that follows these, as [1] on the device."""
        return functional.linear(self.final_norm(states[-1:]), self._head).argmax(dim=1)

    def _embed(self, piece: Piece) -> Tensor:
        if isinstance(piece, VisionFeatures):
            return piece.embeddings
        return self._words[piece if isinstance(piece, Tensor) else upload(torch.tensor(piece), self._device)]

    def _pack(self, positions: Tensor, earlier: Sequence[Reading]) -> Pack:
        angles = upload(positions[self._axes].T.contiguous(), self._device) * self._frequencies
        rotation = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)
        return self._kernels.pack(
            [Lane(rotation, tuple(reading.segment for reading in earlier), causal=True)]
        )

    def _forward(
        self, pack: Pack, x: Tensor, deep: Sequence[tuple[Tensor, Sequence[Tensor]]] = ()
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take `x` through the layers in place. Gives it, and every layer's keys and values.

        `deep` has each picture's rows of `x`, with what is added to them after the first layers.
        """
        kernels = self._kernels
        rows = pack.lanes[0].rows
        # A stride is compiled in, and `expand` would give a lone block another.
        gate = self._open_gate.as_strided((len(pack.table), x.shape[1]), (0, 1))
        keys, values = (x.new_empty(len(self._layers), rows, self._key_width) for _ in range(2))
        for index, stored in enumerate(self._layers):
            layer = stored.fetched(self._device) if self._offloaded else stored
            to_qkv, out, gate_up, down = layer.matrices
            normed = kernels.rms_norm(x, layer.attention_gain, pack, to_qkv.format)
            qkv = kernels.qkv(normed, [to_qkv], layer.gains, pack)
            _, keys[index], values[index] = kernels.split(qkv[:rows])
            attended = kernels.operand(kernels.attend(qkv, pack, index), out.format)
            kernels.accumulate(x, attended, [out], gate, pack)
            normed = kernels.rms_norm(x, layer.mlp_gain, pack, gate_up.format)
            hidden = kernels.operand(kernels.swiglu(normed, [gate_up], pack), down.format)
            kernels.accumulate(x, hidden, [down], gate, pack)
            for slots, additions in deep:
                if index < len(additions):
                    slots += additions[index]
        return x, keys, values


def _frequency_axes(config: EncoderConfig) -> Tensor:
    """The axis that each rotary frequency follows. Only Qwen3-VL interleaves the three."""
    sections = config.text_config.mrope_section
    if not isinstance(config, Qwen3Config):
        return torch.repeat_interleave(torch.tensor(sections))
    axes = torch.zeros(config.text_config.head_dim // 2, dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def _positions(start: int, pieces: Sequence[Piece]) -> Tensor:
    """[3, tokens]: text advances on all three axes, and a picture's slots spread out from its end."""
    parts = []
    for piece in pieces:
        if isinstance(piece, VisionFeatures):
            offsets = torch.stack(
                torch.meshgrid(*map(torch.arange, (1, *piece.grid)), indexing="ij")
            ).flatten(1)
        else:
            offsets = torch.arange(len(piece)).expand(3, -1)
        parts.append(start + offsets)
        start += int(offsets.max()) + 1
    return torch.cat(parts, dim=1)
