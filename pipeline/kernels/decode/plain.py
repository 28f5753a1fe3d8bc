"""The decode operations, in plain torch. `fused` has a fast twin of each.

Activations are [sequences, time, channels] throughout.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.pack import Places

Activation = Literal["none", "silu", "gelu", "swiglu"]


@dataclass(frozen=True)
class Linear:
    """A matrix product and what surrounds it. With several taps it is a causal convolution."""

    weight: Tensor  # [outputs, taps * channels], the oldest tap first
    bias: Tensor | None = None
    taps: int = 1
    dilation: int = 1
    norm_eps: float = 0.0  # if set, each input row is first divided by its root mean square
    activation: Activation = "none"  # for swiglu, gates and values take turns in the rows of `weight`
    fp32: bool = False  # whether the result stays in fp32

    @property
    def reach(self) -> int:
        """The earlier rows that must stand before the first one to be computed."""
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True)
class Attention:
    """The shape of one network's causal attention."""

    heads: int
    key_heads: int
    head_dim: int
    frequencies: Tensor  # [head_dim], for the rotary positions; the second half repeats the first
    eps: float
    window: int  # the most keys that a query sees, its own included
    ring: int  # a position is kept at its remainder by this


class DecodeKernels:
    """A library's product rounds differently for each size of batch, so these get one sequence at a time."""

    name = "plain"
    batches = False
    largest_batch = 4  # A larger one would only slow each of its sequences.

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        """The result has `layer.reach` fewer rows than `x`."""
        if layer.norm_eps:
            x = functional.rms_norm(x, x.shape[-1:], eps=layer.norm_eps)
        length = x.shape[1] - layer.reach
        taps = [x[:, start : start + length] for start in range(0, layer.reach + 1, layer.dilation)]
        y = functional.linear(torch.cat(taps, dim=-1), layer.weight, layer.bias)
        if layer.activation == "swiglu":
            y = functional.silu(y[..., 0::2]) * y[..., 1::2]
        elif layer.activation != "none":
            y = getattr(functional, layer.activation)(y)
        if residual is not None:
            y = y + residual
        return y.float() if layer.fp32 else y

    def attend(
        self, qkv: Tensor, shape: Attention, gains: Tensor | None, places: Places, layer: int, offset: int
    ) -> Tensor:
        """Add the rows' keys and values to each cache, `offset` past its position, and attend over it.

        `gains` is [2, head_dim], if queries and keys are normed.
        """
        attended = []
        for rows, cache, position in zip(qkv, places.caches, places.positions, strict=True):
            first = position + offset
            new = torch.arange(first, first + len(rows), device=qkv.device)
            seen = torch.arange(max(0, first + 1 - shape.window), first + len(rows), device=qkv.device)
            heads = rows.unflatten(-1, (-1, shape.head_dim))
            query, key, value = heads.split([shape.heads, shape.key_heads, shape.key_heads], dim=1)
            if gains is not None:
                query = functional.rms_norm(query, gains.shape[1:], gains[0], shape.eps)
                key = functional.rms_norm(key, gains.shape[1:], gains[1], shape.eps)
            angles = new[:, None, None] * shape.frequencies
            cache[new % shape.ring, layer] = torch.stack([rotate(key, angles), value], dim=1)
            keys, values = cache[seen % shape.ring, layer].permute(1, 2, 0, 3)
            age = new[:, None] - seen
            mixed = functional.scaled_dot_product_attention(
                rotate(query, angles).transpose(0, 1),
                keys,
                values,
                (age >= 0) & (age < shape.window),
                enable_gqa=True,
            )
            attended.append(mixed.transpose(0, 1).flatten(1))
        return torch.stack(attended)

    def snake(self, x: Tensor, shape: Tensor, earlier: Tensor | None = None) -> Tensor:
        """The periodic activation of vocoders. `shape` has each channel's frequency and amplitude.

        The rows `earlier` are put before the result as they are.
        """
        frequency, amplitude = shape
        waved = torch.add(x, amplitude * torch.sin(x * frequency).square()).to(x.dtype)
        return waved if earlier is None else torch.cat([earlier, waved], dim=1)

    def load_rows(self, places: Places) -> Tensor:
        """One row of each sequence's own matrix, as [sequences, width]."""
        return torch.stack([own[row] for own, row in zip(places.caches, places.positions, strict=True)])

    def store_rows(self, places: Places, rows: Tensor) -> None:
        for own, row, values in zip(places.caches, places.positions, rows, strict=True):
            own[row] = values

    def sample(self, logits: Tensor, temperature: Tensor, top_k: Tensor, uniform: Tensor) -> Tensor:
        """A code for each row of `logits`: where its `uniform` falls among the `top_k` likeliest."""
        ranked = logits.sort(dim=-1, descending=True).values
        least = ranked.gather(1, top_k.long().clamp(1, logits.shape[1])[:, None] - 1)
        weights = torch.exp((logits - ranked[:, :1]) / temperature[:, None]) * (logits >= least)
        running = weights.cumsum(dim=-1)
        chosen = (running > uniform[:, None] * running[:, -1:]) & (weights > 0)
        drawn = chosen.int().argmax(dim=-1)
        return torch.where(chosen.any(dim=-1) & (temperature > 0), drawn, logits.argmax(dim=-1))


def new_output(x: Tensor, layer: Linear) -> Tensor:
    """Room for what `linear` gives."""
    columns = len(layer.weight) // 2 if layer.activation == "swiglu" else len(layer.weight)
    return x.new_empty(
        len(x), x.shape[1] - layer.reach, columns, dtype=torch.float32 if layer.fp32 else x.dtype
    )


def attention_passes(length: int) -> list[tuple[bool, bool]]:
    """Whether each launch stores keys, and whether it reads them. Rows of one sequence read each other's."""
    return [(True, True)] if length == 1 else [(True, False), (False, True)]


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary positions, which pair each channel with the one half a head away."""
    first, second = x.chunk(2, dim=-1)
    return (x * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()).to(x.dtype)


def rotary_frequencies(theta: float, head_dim: int) -> Tensor:
    return (1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)).repeat(2)
