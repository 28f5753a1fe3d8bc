"""A language model. It reads a text in parts, so that the earlier parts can be kept for other texts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Pack, Segment
from inkmill.pipeline.networks.language.config import LanguageConfig
from inkmill.pipeline.networks.language.decoder import Decoder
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


class LanguageModel:
    """`at` is how its tensors' names begin. `head` names its output matrix, unless the embeddings serve."""

    def __init__(
        self, config: LanguageConfig, loader: MatrixLoader, at: str, head: str | None, offload: bool = False
    ) -> None:
        self.config = config
        self.device = loader.device
        self.kernels = loader.kernels
        self.decoder = Decoder(config, loader, at, offload=offload)
        self.ones = torch.ones(config.hidden_size, device=self.device)

        table = (config.vocab_size, config.hidden_size)
        self._final_gain = loader.vector(f"{at}.norm.weight", config.hidden_size)
        self.words = loader.weights.take(f"{at}.embed_tokens.weight", *table).to(self.device)
        self._head = self.words
        if head:
            self._head = loader.weights.take(head, *table).to(self.device)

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
        pack = self._pack(positions, earlier)
        x = self.words.new_zeros(pack.rows, self.config.hidden_size)
        additions = []
        end = 0
        for piece in pieces:
            embeddings = self._embed(piece)
            rows = slice(end, end + len(embeddings))
            x[rows] = embeddings
            end = rows.stop
            if isinstance(piece, VisionFeatures) and piece.deep:
                additions.append((rows, piece.deep))
        if additions:
            x, keys, values = self._forward(pack, x, additions)
        else:
            x, keys, values = self._graphs(pack, x)
        return x[:end], Prefix(Segment(KvTensor(keys), KvTensor(values)), int(positions.max()) + 1)

    def final_norm(self, states: Tensor) -> Tensor:
        return functional.rms_norm(states, states.shape[1:], self._final_gain, self.kernels.eps)

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(self.final_norm(states), self._head).float()

    def rotation(self, positions: Tensor) -> Tensor:
        """The cosine and sine for each pair of channels, from positions on the device.

        They are [rows, frequencies], or [rows, 1] for text, which stands alike on every axis.
        """
        angles = positions * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)

    def _embed(self, piece: Piece) -> Tensor:
        if isinstance(piece, VisionFeatures):
            return piece.embeddings
        return self.words[upload(torch.tensor(piece), self.device)]

    def _pack(self, positions: Tensor, earlier: Sequence[Prefix]) -> Pack:
        rotation = self.rotation(upload(positions[self._axes].T.contiguous(), self.device))
        return self.kernels.pack([Lane(rotation, tuple(part.segment for part in earlier), causal=True)])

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
