"""The autoencoders' layers, over still pictures in [height, width, channels]."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.arena import lodged
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.weights.stored import Weights


class RowLocal(Protocol):
    """A layer whose output rows depend only on input rows within `reach`, so that it can run in strips."""

    zoom: int
    reach: int

    def __call__(self, x: Tensor) -> Tensor: ...


class Conv:
    def __init__(self, weight: Tensor, bias: Tensor, stride: int = 1) -> None:
        self.weight = lodged(weight.contiguous(memory_format=torch.channels_last))
        self.bias = bias.float()
        self._stride = stride
        self._padding = weight.shape[-1] // 2 if stride == 1 else 0

    def __call__(self, x: Tensor) -> Tensor:
        return self.unbiased(x).add_(self.bias)

    def unbiased(self, x: Tensor) -> Tensor:
        """The bias costs a pass over memory, so callers leave it to the kernel that follows."""
        if self.weight.shape[-1] == 1:
            return functional.linear(x, self.weight.flatten(1))
        y = functional.conv2d(x[None].permute(0, 3, 1, 2), self.weight, None, self._stride, self._padding)
        return y[0].permute(1, 2, 0).contiguous()


@dataclass(frozen=True)
class Source:
    """Where layers get their weights. Both autoencoders were built for video, and one is still stored so."""

    weights: Weights
    kernels: Kernels
    has_frames: bool  # whether most of its kernels have an axis for time

    def conv(self, name: str, inputs: int, outputs: int, kernel: int = 3) -> Conv:
        if not self.has_frames:
            return self.flat_conv(name, inputs, outputs, kernel)
        # A still picture is a video's first frame, and a causal kernel sees only zeros before it.
        weight = self.weights.take(f"{name}.weight", outputs, inputs, kernel, kernel, kernel)[:, :, -1]
        return Conv(weight, self.weights.take(f"{name}.bias", outputs))

    def flat_conv(self, name: str, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> Conv:
        weight = self.weights.take(f"{name}.weight", outputs, inputs, kernel, kernel)
        return Conv(weight, self.weights.take(f"{name}.bias", outputs), stride)

    def gain(self, name: str, width: int, axes: int = 3) -> Tensor:
        return self.weights.take(f"{name}.gamma", width, *[1] * axes).flatten().float() * float(width**0.5)

    def skip_time_conv(self, name: str, inputs: int, outputs: int) -> None:
        """Skip the convolution over time, which acts only from a video's second frame on."""
        frames = (3,) if self.has_frames else ()
        self.weights.skip(f"{name}.time_conv.weight", outputs, inputs, *frames, 1, 1)
        self.weights.skip(f"{name}.time_conv.bias", outputs)


class Residual:
    zoom = 1
    reach = 2

    def __init__(self, source: Source, name: str, inputs: int, outputs: int) -> None:
        self._kernels = source.kernels
        self._first_gain = source.gain(f"{name}.norm1", inputs)
        self._second_gain = source.gain(f"{name}.norm2", outputs)
        self._first = source.conv(f"{name}.conv1", inputs, outputs)
        self._second = source.conv(f"{name}.conv2", outputs, outputs)
        self._skip = source.conv(f"{name}.conv_shortcut", inputs, outputs, 1) if inputs != outputs else None
        self._bias = self._second.bias + (self._skip.bias if self._skip else 0)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._first.unbiased(self._kernels.pixel_norm(x, None, self._first_gain))
        y = self._kernels.pixel_norm(y, self._first.bias, self._second_gain)
        y = self._second.unbiased(y)
        return self._kernels.pixel_sum(y, self._bias, self._skip.unbiased(x) if self._skip else x)


class Middle:
    """The only attention, at the latents' size, between two residual blocks."""

    def __init__(self, source: Source, name: str, width: int) -> None:
        self._blocks = residuals(source, name, (width, width), 2)
        self._gain = source.gain(f"{name}.attentions.0.norm", width, axes=2)
        self._qkv = source.flat_conv(f"{name}.attentions.0.to_qkv", width, 3 * width, 1)
        self._out = source.flat_conv(f"{name}.attentions.0.proj", width, width, 1)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._blocks[0](x)
        normed = (functional.normalize(x.float(), dim=-1) * self._gain).to(x.dtype)
        query, key, value = self._qkv(normed).flatten(0, 1)[None, None].chunk(3, dim=-1)
        attended = functional.scaled_dot_product_attention(query, key, value).reshape(x.shape)
        return self._blocks[1](x + self._out(attended))


class Head:
    zoom = 1
    reach = 1

    def __init__(self, source: Source, name: str, inputs: int, outputs: int) -> None:
        self._kernels = source.kernels
        self._gain = source.gain(f"{name}.norm_out", inputs)
        conv = source.conv(f"{name}.conv_out", inputs, outputs)
        # With few channels cuDNN leaves the tensor cores, and takes 4.5 ms at 1024x1024.
        padding = -outputs % (32 if conv.weight.is_cuda else 8)
        self._conv = Conv(functional.pad(conv.weight, (0, 0, 0, 0, 0, 0, 0, padding)), conv.bias)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._conv.unbiased(self._kernels.pixel_norm(x, None, self._gain))
        bias = self._conv.bias
        return (y[..., : len(bias)] + bias).to(x.dtype)


class Halving:
    """Halves a picture's sides. `in_time` marks one that would also halve a video's frames."""

    def __init__(self, source: Source, name: str, width: int, in_time: bool) -> None:
        self._conv = source.flat_conv(f"{name}.resample.1", width, width, stride=2)
        if in_time:
            source.skip_time_conv(name, width, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._conv(functional.pad(x, (0, 0, 0, 1, 0, 1)))


class Doubling:
    """Doubling each pixel and then a 3x3 convolution is four 2x2 convolutions, at 4/9 of the work."""

    zoom = 2
    reach = 1

    def __init__(self, source: Source, name: str, inputs: int, outputs: int, in_time: bool) -> None:
        self._kernels = source.kernels
        conv = source.flat_conv(f"{name}.resample.1", inputs, outputs)
        taps = conv.bias.new_tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])  # [phase, tap, 3]
        phases = torch.einsum("iay,jbx,ocyx->ijocab", taps, taps, conv.weight.float())
        self._conv = Conv(phases.flatten(0, 2).to(conv.weight.dtype), conv.bias)
        self.device = conv.weight.device
        if in_time:
            source.skip_time_conv(name, inputs, 2 * inputs)

    def __call__(self, x: Tensor, skip: Tensor | None = None, sources: Tensor | None = None) -> Tensor:
        return self._kernels.interleave(self._conv.unbiased(x), self._conv.bias, skip, sources)


def residuals(source: Source, name: str, widths: tuple[int, int], count: int) -> list[Residual]:
    inputs, outputs = widths
    return [
        Residual(source, f"{name}.resnets.{index}", outputs if index else inputs, outputs)
        for index in range(count)
    ]
