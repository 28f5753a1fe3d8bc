"""Convolutions and group norms over the few frames that a video autoencoder makes of one picture.

A frame is [height, width, channels]. A convolution leaves its bias to whatever reads its result next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.weights.stored import Weights

Frames = Sequence[Tensor]
_GROUPS = 32
_ALIGNMENT = 8  # cuDNN's fast kernels need this many channels, or a multiple.


@dataclass(frozen=True)
class Conv:
    """Each output frame has its own slice of the kernel, so no tap falls on the padding in time."""

    kernels: Sequence[tuple[slice, Tensor]]  # for each output: the frames that it reads, and its weights
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, frames: int = 1, wanted: slice = slice(None)) -> "Conv":
        """`weight` is [outputs, inputs, time, height, width]. Only the `wanted` frames are computed."""
        reach = weight.shape[2] // 2
        weight = functional.pad(weight, (0,) * 9 + (-len(weight) % _ALIGNMENT,))
        slices: dict[tuple[int, int], Tensor] = {}
        kernels = []
        for frame in range(frames)[wanted]:
            read = slice(max(0, frame - reach), min(frames, frame + reach + 1))
            taps = (read.start - frame + reach, read.stop - frame + reach)
            if taps not in slices:
                slices[taps] = weight[:, :, slice(*taps)].clone(memory_format=torch.channels_last_3d)
            kernels.append((read, slices[taps]))
        return cls(kernels, bias.float())

    def __call__(self, x: Tensor) -> Frames:
        """`x` is [frames, height, width, channels]."""
        return [_convolve(x[read], weight)[..., : len(self.bias)] for read, weight in self.kernels]


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    if weight.shape[3] == 1:
        return functional.linear(x[0], weight.flatten(1))
    if x.device.type == "cpu":  # Its 3-D convolutions are slow, and in bf16 very slow.
        planes = zip(x.float().split(1), weight.float().unbind(2), strict=True)
        taps = [functional.conv2d(frame.permute(0, 3, 1, 2), tap, padding=1) for frame, tap in planes]
        return sum(taps[1:], taps[0])[0].permute(1, 2, 0).to(x.dtype)
    if len(x) == 1:
        return functional.conv2d(x.permute(0, 3, 1, 2), weight[:, :, 0], padding=1)[0].permute(1, 2, 0)
    convolved = functional.conv3d(x[None].permute(0, 4, 1, 2, 3), weight, padding=(0, 1, 1))
    return convolved[0, :, 0].permute(1, 2, 0)


@dataclass(frozen=True)
class GroupNorm:
    """Its statistics are those of all the frames together."""

    gain: Tensor
    shift: Tensor
    eps: float
    kernels: Kernels

    @classmethod
    def load(cls, weights: Weights, name: str, width: int, eps: float, kernels: Kernels) -> "GroupNorm":
        gain, shift = (weights.take(f"{name}.{part}", width).float() for part in ("weight", "bias"))
        return cls(gain, shift, eps, kernels)

    def factors(self, frames: Frames, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The scale and shift that do its work on frames which still lack `bias`."""
        means, squares = torch.stack([self.kernels.pixel_moments(frame) for frame in frames]).mean(dim=0)
        variances = squares - means**2
        if bias is not None:
            means = means + bias
        between, mean = torch.var_mean(means.view(_GROUPS, -1), dim=1, correction=0, keepdim=True)
        variance = variances.view(_GROUPS, -1).mean(dim=1, keepdim=True) + between
        scale = self.gain.view(_GROUPS, -1) * (variance + self.eps).rsqrt().float()
        offset = -mean.float() if bias is None else bias.view(_GROUPS, -1) - mean.float()
        return scale.flatten(), torch.addcmul(self.shift, offset.expand_as(scale).flatten(), scale.flatten())

    def __call__(
        self, frames: Frames, bias: Tensor | None = None, modulation: Tensor | None = None
    ) -> Tensor:
        """The norm and then SiLU, with the frames stacked. `modulation` is a further scale and shift."""
        scale, shift = self.factors(frames, bias)
        if modulation is not None:
            more, after = modulation.chunk(2)
            scale = scale * (1 + more)
            shift = shift * (1 + more) + after
        out = frames[0].new_empty(len(frames), *frames[0].shape)
        for frame, room in zip(frames, out, strict=True):
            self.kernels.pixel_silu(frame, scale, shift, room)
        return out


@dataclass(frozen=True)
class Residual:
    first_norm: GroupNorm
    first: Conv
    second_norm: GroupNorm
    second: Conv
    shortcut: Conv | None  # 1x1, where the width changes

    def __call__(self, frames: Frames, modulation: Tensor | None = None) -> Frames:
        hidden = self.first(self.first_norm(frames))
        hidden = self.second(self.second_norm(hidden, self.first.bias, modulation))
        bias = self.second.bias
        if self.shortcut:
            frames = [self.shortcut(frame[None])[0] for frame in frames]
            bias = bias + self.shortcut.bias
        add = self.first_norm.kernels.pixel_sum
        return [add(new, bias, old) for new, old in zip(hidden, frames, strict=True)]
