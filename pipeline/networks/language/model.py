"""A language model. It reads a text in parts, so that the earlier parts can be kept for other texts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.arena import lodged
from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Pack, Segment
from inkmill.pipeline.networks.language.config import LanguageConfig
from inkmill.pipeline.networks.language.decoder import Decoder, Layer, LayerLoader
from inkmill.pipeline.networks.language.passes import Prefill
from inkmill.pipeline.networks.matrices import MatrixLoader


@dataclass(frozen=True)
class VisionFeatures:
    """What a vision tower makes of one picture, [slots, hidden] each."""

    grid: tuple[int, int]  # its rows and columns of slots
    embeddings: Tensor
    deep: Sequence[Tensor] = ()  # Qwen3-VL adds these after each of the language model's first layers.

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes * (1 + len(self.deep))


Piece = Sequence[int] | VisionFeatures  # Tokens or a picture.


@dataclass(frozen=True)
class Prefix:
    """What the later parts of a text need of one that has been read."""

    segment: Segment
    end_position: int

    @property
    def nbytes(self) -> int:
        return self.segment.nbytes


class Names(NamedTuple):
    """Where a checkpoint has a language model's tensors. With no `head`, the embeddings serve as one."""

    at: str
    words: str = "embed_tokens"
    final_norm: str = "norm"
    head: str | None = None


class LanguageModel:
    def __init__(
        self,
        config: LanguageConfig,
        loader: MatrixLoader,
        names: Names,
        layer: Callable[[LayerLoader], Layer] = Layer.load,
        offload: bool = False,
    ) -> None:
        self.config = config
        self.device = loader.device
        self.kernels = loader.kernels
        self.decoder = Decoder(config, loader, names.at, layer, offload=offload)
        self.ones = torch.ones(config.hidden_size, device=self.device)

        table = (config.vocab_size, config.hidden_size)
        self._final_gain = loader.vector(f"{names.at}.{names.final_norm}.weight", config.hidden_size)
        self.words = lodged(loader.weights.take(f"{names.at}.{names.words}.weight", *table).to(self.device))
        self._head = self.words
        if names.head:
            self._head = lodged(loader.weights.take(names.head, *table).to(self.device))

        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        self._frequencies = (1 / config.rope_theta**exponents).to(self.device)
        self._axes = torch.tensor(config.frequency_axes)
        self._graphs = Graphs(self.kernels, self._forward)

    def record_graphs(self, most_rows: int = 256) -> None:
        """`most_rows` should hold most prompts."""
        # Fetching offloaded layers takes far longer than launching them.
        if self.decoder.offloaded or self.device.type != "cuda":
            return
        for rows in range(most_rows, 0, -self.kernels.block_rows):
            pack = self._pack(_positions(0, [range(rows)]), earlier=())
            self._graphs.record(pack, self.words.new_zeros(rows, self.config.hidden_size))

    def read(self, pieces: Sequence[Piece], earlier: Sequence[Prefix] = ()) -> tuple[Tensor, Prefix]:
        """Read text and pictures in one pass. Gives every token's state from before the final norm."""
        positions = _positions(earlier[-1].end_position if earlier else 0, pieces)
        rows = []
        additions = []
        for piece in pieces:
            if not isinstance(piece, VisionFeatures):
                rows.append(self.embed(piece))
                continue
            start = sum(map(len, rows))
            rows.append(piece.embeddings)
            if piece.deep:
                additions.append((slice(start, start + len(piece.embeddings)), piece.deep))
        return self.read_rows(torch.cat(rows), positions, earlier, additions=additions)

    def read_rows(
        self,
        rows: Tensor,
        positions: Tensor,
        earlier: Sequence[Prefix],
        causal: bool = True,
        additions: Sequence[tuple[slice, Sequence[Tensor]]] = (),
    ) -> tuple[Tensor, Prefix]:
        """Like `read`, for embeddings at positions of the caller's own, which are [3, rows] on the host."""
        pack = self._pack(positions, earlier, causal)
        x = functional.pad(rows, (0, 0, 0, pack.rows - len(rows)))
        if additions:
            x, keys, values = self._forward(pack, x, additions)
        else:
            x, keys, values = self._graphs(pack, x)
        return x[: len(rows)], Prefix(Segment(KvTensor(keys), KvTensor(values)), int(positions.max()) + 1)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.words[upload(torch.tensor(ids), self.device)]

    def final_norm(self, states: Tensor) -> Tensor:
        return functional.rms_norm(states, states.shape[1:], self._final_gain, self.kernels.eps)

    def logits(self, states: Tensor, kernels: Kernels | None = None) -> Tensor:
        return (
            (kernels or self.kernels).product(Operand(self.final_norm(states)), Operand(self._head)).float()
        )

    def rotation(self, positions: Tensor) -> Tensor:
        """The cosine and sine for each pair of channels, from positions on the device.

        They are [rows, frequencies], or [rows, 1] for text, which stands alike on every axis.
        """
        angles = positions * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)

    def rotation_at(self, positions: Tensor) -> Tensor:
        """Likewise, from [3, rows] on the host."""
        return self.rotation(upload(positions[self._axes].T.contiguous(), self.device))

    def _pack(self, positions: Tensor, earlier: Sequence[Prefix], causal: bool = True) -> Pack:
        prefix = tuple(part.segment for part in earlier)
        return self.kernels.pack([Lane(self.rotation_at(positions), prefix, causal)])

    def _forward(
        self, pack: Pack, x: Tensor, additions: Sequence[tuple[slice, Sequence[Tensor]]] = ()
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The last layer's output, and every layer's keys and values."""
        shape = (self.config.num_hidden_layers, pack.lanes[0].rows, self.config.key_width)
        run = Prefill(self.kernels, pack, self.ones, x.new_empty(shape), x.new_empty(shape))
        return self.decoder(x, run, additions), run.keys, run.values


def _positions(start: int, pieces: Sequence[Piece]) -> Tensor:
    """[3, tokens]: text advances on all three axes, and a picture's slots spread out from its end."""
    parts = []
    for piece in pieces:
        if isinstance(piece, VisionFeatures):
            axes = map(torch.arange, (1, *piece.grid))
            offsets = torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)
        else:
            offsets = torch.arange(len(piece)).expand(3, -1)
        parts.append(start + offsets)
        start += int(offsets.max()) + 1
    return torch.cat(parts, dim=1)
