"""The decoder's layers, and the loop over them. A `Pass` carries out their operations on one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.networks.language.config import DecoderConfig
from inkmill.pipeline.networks.matrices import MatrixLoader, fetched, on_device, on_host
from inkmill.pipeline.weights.layouts import Layout

Move = Callable[[Operand], Operand]  # It takes a matrix to another device.


class Projection(NamedTuple):
    """An RMS norm, and then a product."""

    matrix: Operand
    gain: Tensor | None  # The norm's, unless it is folded into the matrix.

    def moved(self, move: Move) -> "Projection":
        return Projection(move(self.matrix), self.gain)


class Pass(Protocol):
    """One batch on its way through the layers: its kernels, its positions and its caches."""

    def attend(self, x: Tensor, qkv: Projection, head_gains: Tensor | None, layer: int) -> Tensor: ...

    def swiglu(self, x: Tensor, gate_up: Projection) -> Tensor: ...

    def add(self, total: Tensor, x: Tensor, matrix: Operand) -> Tensor:
        """`total` plus a product. It may be `total` itself, changed in place."""


class Mlp(Protocol):
    """The half of a layer that a model may replace, as with a mixture of experts."""

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        """`x` plus this MLP's result for it."""

    def moved(self, move: Move) -> Self: ...


@dataclass(frozen=True)
class LayerLoader:
    """Takes one layer's tensors from a checkpoint, in the layout that its kernels read.

    Packed kernels rotate neighbouring channels. Decode kernels have each norm's gain `folded` into the matrix
    that follows it, so that a layer is five launches.
    """

    config: DecoderConfig
    matrices: MatrixLoader
    at: str
    folded: bool

    def projection(self, norm: str, module: str, parts: dict[str, int], biased: bool = False) -> Projection:
        matrix = self._matrix(module, self.config.hidden_size, parts, biased)
        gain = self.vector(f"{norm}.weight", self.config.hidden_size)
        if self.folded:
            return Projection(matrix._replace(data=matrix.data * gain), None)
        return Projection(matrix, gain.float())

    def output(self, module: str, name: str, inner: int) -> Operand:
        """The matrix whose product is added to the layer's input."""
        matrix = self._matrix(module, inner, {name: self.config.hidden_size})
        if not self.config.layer_scale:
            return matrix
        scale = self.vector(f"{module}_layer_scale.scale", self.config.hidden_size)
        return matrix._replace(data=matrix.data * scale[:, None])

    def vector(self, name: str, length: int) -> Tensor:
        return self._loader.vector(f"{self.at}.{name}", length)

    def _matrix(self, module: str, inner: int, parts: dict[str, int], biased: bool = False) -> Operand:
        layers = {f"{self.at}.{module}.{part}": columns for part, columns in parts.items()}
        return self._loader.streams({"": Layout(inner, layers)}, biased)[0]

    @property
    def _loader(self) -> MatrixLoader:
        if self.folded:
            return self.matrices
        return replace(self.matrices, reorder=self._reordered)

    def _reordered(self, layer: str, rows: Tensor) -> Tensor:
        if layer.endswith(("q_proj", "k_proj", "q_norm", "k_norm")):
            return pair_neighbours(rows, self.config.head_dim)
        return rows


def pair_neighbours(rows: Tensor, head_dim: int) -> Tensor:
    """As stored, a channel rotates with the one half a head away. A new order changes no score."""
    return rows.view(-1, 2, head_dim // 2, *rows.shape[1:]).transpose(1, 2).flatten(0, 2)


@dataclass(frozen=True)
class SwiGlu:
    """The usual MLP."""

    gate_up: Projection
    down: Operand

    @classmethod
    def load(cls, load: LayerLoader) -> "SwiGlu":
        hidden = load.config.intermediate_size
        gate_up = load.projection("post_attention_layernorm", "mlp", {"gate_proj": hidden, "up_proj": hidden})
        if load.folded:  # Decode kernels read gates and values in turns.
            rows = gate_up.matrix.data.unflatten(0, (2, hidden)).transpose(0, 1).flatten(0, 1)
            gate_up = Projection(Operand(rows), None)
        return cls(gate_up, load.output("mlp", "down_proj", hidden))

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        return run.add(x, run.swiglu(x, self.gate_up), self.down)

    def moved(self, move: Move) -> "SwiGlu":
        return SwiGlu(self.gate_up.moved(move), move(self.down))


@dataclass(frozen=True)
class Layer:
    qkv: Projection
    head_gains: Tensor | None  # [2, head_dim], if queries and keys are normed
    out: Operand
    mlp: Mlp

    @classmethod
    def load(cls, load: LayerLoader) -> "Layer":
        config = load.config
        sides = {"q_proj": config.query_width, "k_proj": config.key_width, "v_proj": config.key_width}
        qkv = load.projection("input_layernorm", "self_attn", sides, config.qkv_bias)
        gains = None
        if config.query_key_norm:
            gains = torch.stack(
                [load.vector(f"self_attn.{side}_norm.weight", config.head_dim) for side in "qk"]
            )
            gains = gains if load.folded else gains.float()
        return cls(qkv, gains, load.output("self_attn", "o_proj", config.query_width), SwiGlu.load(load))

    def moved(self, move: Move) -> "Layer":
        return Layer(self.qkv.moved(move), self.head_gains, move(self.out), self.mlp.moved(move))


class Decoder:
    """A stack of layers. With `offload`, their matrices stay on the host and are fetched for each pass."""

    def __init__(
        self,
        config: DecoderConfig,
        matrices: MatrixLoader,
        at: str,
        layer: Callable[[LayerLoader], Layer] = Layer.load,
        folded: bool = False,
        offload: bool = False,
    ) -> None:
        self.config = config
        self.offloaded = offload
        self.layers: list[Layer] = []
        for index in range(config.num_hidden_layers):
            loaded = layer(LayerLoader(config, matrices, f"{at}.layers.{index}", folded))
            self.layers.append(loaded.moved(on_host if offload else on_device))

    def __call__(
        self, x: Tensor, run: Pass, additions: Sequence[tuple[slice, Sequence[Tensor]]] = ()
    ) -> Tensor:
        """The last layer's output. `additions` are rows of `x`, and what they gain after the first layers."""
        for index, layer in enumerate(self.layers):
            if self.offloaded:
                layer = layer.moved(partial(fetched, device=x.device))
            attended = run.attend(x, layer.qkv, layer.head_gains, index)
            x = run.add(x, attended, layer.out)
            x = layer.mlp(x, run)
            for rows, features in additions:
                if index < len(features):
                    x[rows] += features[index]
        return x
