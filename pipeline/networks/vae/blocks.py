"""The autoencoder's layers. It was built for video: `in_time` marks a stage that would resample frames."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.weights.stored import Weights


class RowLocal(Protocol):
    """A layer whose output rows depend only on input rows within `reach`, so that it can run in strips."""

    zoom: int
    reach: int

    def __call__(self, x: Tensor) -> Tensor: ...


class Conv:
    def __init__(self, weights: Weights, name: str, inputs: int, outputs: int, kernel: int = 3) -> None:
        weight = weights.take(f"{name}.weight", outputs, inputs, kernel, kernel)
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias = weights.take(f"{name}.bias", outputs).float()
        self.stride, self.padding = 1, kernel // 2

    def __call__(self, x: Tensor) -> Tensor:
        return self.unbiased(x).add_(self.bias)

    def unbiased(self, x: Tensor) -> Tensor:
        """The bias costs a pass over memory, so callers leave it to the kernel that follows."""
        if self.weight.shape[-1] == 1:
            return functional.linear(x, self.weight.flatten(1))
        y = functional.conv2d(x[None].permute(0, 3, 1, 2), self.weight, None, self.stride, self.padding)
        return y[0].permute(1, 2, 0).contiguous()


class Residual:
    def __init__(self, weights: Weights, kernels: PlainKernels, name: str, inputs: int, outputs: int) -> None:
        self._kernels = kernels
        self._gains = _gain(weights, f"{name}.norm1", inputs), _gain(weights, f"{name}.norm2", outputs)
        self._first = Conv(weights, f"{name}.conv1", inputs, outputs)
        self._second = Conv(weights, f"{name}.conv2", outputs, outputs)
        self._skip = Conv(weights, f"{name}.conv_shortcut", inputs, outputs, 1) if inputs != outputs else None
        self._bias = self._second.bias + (self._skip.bias if self._skip else 0)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._first.unbiased(self._kernels.pixel_norm(x, None, self._gains[0]))
        y = self._kernels.pixel_norm(y, self._first.bias, self._gains[1])
        y = self._second.unbiased(y)
        return self._kernels.pixel_sum(y, self._bias, self._skip.unbiased(x) if self._skip else x)


class Middle:
    """The only attention, at the latents' size, between two residual blocks."""

    def __init__(self, weights: Weights, kernels: PlainKernels, name: str, width: int) -> None:
        self._blocks = _residuals(weights, kernels, name, (width, width), 2)
        self._gain = _gain(weights, f"{name}.attentions.0.norm", width, axes=2)
        self._qkv = Conv(weights, f"{name}.attentions.0.to_qkv", width, 3 * width, 1)
        self._out = Conv(weights, f"{name}.attentions.0.proj", width, width, 1)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._blocks[0](x)
        normed = (functional.normalize(x.float(), dim=-1) * self._gain).to(x.dtype)
        query, key, value = self._qkv(normed).flatten(0, 1)[None, None].chunk(3, dim=-1)
        attended = functional.scaled_dot_product_attention(query, key, value).reshape(x.shape)
        return self._blocks[1](x + self._out(attended))


class Head:
    zoom, reach = 1, 1

    def __init__(self, weights: Weights, kernels: PlainKernels, name: str, inputs: int, outputs: int) -> None:
        self._kernels = kernels
        self._gain = _gain(weights, f"{name}.norm_out", inputs)
        self._conv = Conv(weights, f"{name}.conv_out", inputs, outputs)
        # With RGBA's 4 channels cuDNN leaves the tensor cores, and takes 4.5 ms at 1024x1024.
        padded = functional.pad(self._conv.weight, (0, 0, 0, 0, 0, 0, 0, -outputs % 8))
        self._conv.weight = padded.contiguous(memory_format=torch.channels_last)

    def __call__(self, x: Tensor) -> Tensor:
        y, bias = self._conv.unbiased(self._kernels.pixel_norm(x, None, self._gain)), self._conv.bias
        return (y[..., : len(bias)] + bias).to(x.dtype)


class DownStage:
    """`in_time` is None for the last stage, which keeps its size."""

    def __init__(
        self,
        weights: Weights,
        kernels: PlainKernels,
        index: int,
        widths: tuple[int, int],
        blocks: int,
        in_time: bool | None,
    ) -> None:
        name, width = f"encoder.down_blocks.{index}", widths[1]
        self._blocks = _residuals(weights, kernels, name, widths, blocks)
        self._in_time, self._halve = in_time, None
        if in_time is not None:
            self._halve = Conv(weights, f"{name}.downsampler.resample.1", width, width)
            self._halve.stride, self._halve.padding = 2, 0
        if in_time:
            _skip_time_conv(weights, f"{name}.downsampler", width, width)

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for block in self._blocks:
            y = block(y)
        if self._halve:
            y = self._halve(functional.pad(y, (0, 0, 0, 1, 0, 1)))
        return y + self._shortcut(x, *y.shape)

    def _shortcut(self, x: Tensor, height: int, width: int, channels: int) -> Tensor:
        """Fold each 2x2 of pixels into channels, after an empty frame if time is halved, and average."""
        side = len(x) // height
        folded = x.view(height, side, width, side, -1).permute(0, 2, 4, 1, 3).flatten(3)
        if self._in_time:
            folded = functional.pad(folded, (side * side, 0))
        return folded.reshape(height, width, channels, -1).mean(dim=-1)


class UpStage:
    """`in_time` is None for the last stage, which keeps its size and has no shortcut."""

    def __init__(
        self,
        weights: Weights,
        kernels: PlainKernels,
        index: int,
        widths: tuple[int, int],
        blocks: int,
        in_time: bool | None,
    ) -> None:
        name, (inputs, width) = f"decoder.up_blocks.{index}", widths
        self._kernels = kernels
        self._blocks = _residuals(weights, kernels, name, widths, blocks)
        self.zoom, self.reach = (1, 2 * blocks) if in_time is None else (2, 2 * blocks + 1)
        if in_time is None:
            return
        if in_time:
            _skip_time_conv(weights, f"{name}.upsampler", width, 2 * width)
        self._double = Conv(weights, f"{name}.upsampler.resample.1", width, width)
        self._double.weight = _phases(self._double.weight)
        self.device = self._double.weight.device
        # The shortcut spreads the input's channels over (channel, frame, row, column), and keeps one frame.
        spread = torch.arange(width * (8 if in_time else 4), device=self.device)
        sources = (spread // (len(spread) // inputs)).view(width, -1, 2, 2)[:, -1]
        self._sources = sources.permute(1, 2, 0).contiguous().int()

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for block in self._blocks:
            y = block(y)
        if self.zoom == 1:
            return y
        return self._kernels.interleave(self._double.unbiased(y), self._double.bias, x, self._sources)


def _phases(weight: Tensor) -> Tensor:
    """Doubling each pixel and then a 3x3 convolution is four 2x2 convolutions, at 4/9 of the work."""
    taps = weight.new_tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]]).float()  # [phase, tap, 3]
    phases = torch.einsum("iay,jbx,ocyx->ijocab", taps, taps, weight.float())
    return phases.flatten(0, 2).to(weight.dtype).contiguous(memory_format=torch.channels_last)


def _residuals(
    weights: Weights, kernels: PlainKernels, name: str, widths: tuple[int, int], count: int
) -> list[Residual]:
    inputs, outputs = widths
    return [
        Residual(weights, kernels, f"{name}.resnets.{index}", outputs if index else inputs, outputs)
        for index in range(count)
    ]


def _gain(weights: Weights, name: str, width: int, axes: int = 3) -> Tensor:
    return weights.take(f"{name}.gamma", width, *[1] * axes).flatten().float() * float(width**0.5)


def _skip_time_conv(weights: Weights, name: str, inputs: int, outputs: int) -> None:
    """It acts from a video's second frame on."""
    weights.skip(f"{name}.time_conv.weight", outputs, inputs, 1, 1)
    weights.skip(f"{name}.time_conv.bias", outputs)
