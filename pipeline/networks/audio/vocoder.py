"""The vocoder, which turns codes into sound. It is causal, so each frame can be played as it comes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from inkmill.pipeline.kernels.decode.plain import DecodeKernels, Linear
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.networks.audio.codebooks import Codebooks, take_linear
from inkmill.pipeline.networks.audio.config import VocoderConfig
from inkmill.pipeline.networks.language.cached import CachedDecoder
from inkmill.pipeline.weights.stored import Weights

MAX_FRAMES = 32  # in one call
_KERNEL = 7
_DILATIONS = (1, 3, 9)


@dataclass
class _History:
    """The last inputs of each convolution in turn, which are all that it needs of earlier frames."""

    old: Iterator[Tensor]
    new: list[Tensor] = field(default_factory=list)

    def before(self, x: Tensor) -> Tensor:
        earlier = next(self.old).unflatten(1, (-1, x.shape[-1]))
        return self._kept(torch.cat([earlier, x], dim=1), earlier)

    def before_snake(self, kernels: DecodeKernels, x: Tensor, shape: Tensor) -> Tensor:
        earlier = next(self.old).unflatten(1, (-1, x.shape[-1]))
        return self._kept(kernels.snake(x, shape, earlier), earlier)

    def _kept(self, joined: Tensor, earlier: Tensor) -> Tensor:
        self.new.append(joined[:, -earlier.shape[1] :].flatten(1))
        return joined


class _Loader:
    """Takes layers from the checkpoint in the order that they run, and notes how much history each keeps."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.history_sizes: list[int] = []

    def conv(self, name: str, inputs: int, outputs: int, kernel: int, dilation: int = 1) -> Linear:
        weight = self.weights.take(f"{name}.conv.weight", outputs, inputs, kernel)
        bias = self.weights.take(f"{name}.conv.bias", outputs)
        return self.noted(Linear(weight.transpose(1, 2).flatten(1).contiguous(), bias, kernel, dilation))

    def upsampler(self, name: str, inputs: int, outputs: int, rate: int, taps: int) -> Linear:
        """A transposed convolution is a plain one that gives `rate` rows side by side."""
        weight = self.weights.take(f"{name}.conv.weight", inputs, outputs, taps * rate)
        bias = self.weights.take(f"{name}.conv.bias", outputs)
        weight = weight.unflatten(2, (taps, rate)).flip(2).permute(3, 1, 2, 0)
        return self.noted(Linear(weight.reshape(rate * outputs, -1).contiguous(), bias.repeat(rate), taps))

    def snake(self, name: str, width: int) -> Tensor:
        alpha, beta = (self.weights.take(f"{name}.{word}", width).float().exp() for word in ("alpha", "beta"))
        return torch.stack([alpha, 1 / (beta + 1e-9)])

    def noted(self, layer: Linear) -> Linear:
        if layer.reach:
            self.history_sizes.append(layer.reach * layer.weight.shape[1] // layer.taps)
        return layer


class _ConvNextStage:
    """Its depthwise convolution and the layer norm's centring are both linear, so they are one product."""

    def __init__(self, load: _Loader, at: str, width: int, rate: int) -> None:
        def take(name: str, *shape: int) -> Tensor:
            return load.weights.take(f"{at}.1.{name}", *shape).float()

        self._upsampler = load.upsampler(f"{at}.0", width, width, rate, taps=1)
        like = self._upsampler.weight
        centre = torch.eye(width, device=like.device) - 1 / width
        taps = centre[:, None] * take("dwconv.conv.weight", width, 1, _KERNEL)[:, 0].T
        bias = centre @ take("dwconv.conv.bias", width)
        self._conv = load.noted(Linear(taps.flatten(1).contiguous().to(like), bias.to(like), _KERNEL))

        weight = take("pwconv1.weight", 4 * width, width)
        bias = take("pwconv1.bias", 4 * width) + weight @ take("norm.bias", width)
        weight = weight * take("norm.weight", width)
        self._widen = Linear(weight.to(like), bias.to(like), norm_eps=1e-6, activation="gelu")

        gamma = take("gamma", width)
        weight = take("pwconv2.weight", width, 4 * width) * gamma[:, None]
        self._narrow = Linear(weight.to(like), (take("pwconv2.bias", width) * gamma).to(like))

    def __call__(self, kernels: DecodeKernels, x: Tensor, history: _History) -> Tensor:
        x = kernels.linear(x, self._upsampler).view(len(x), -1, x.shape[-1])
        centred = kernels.linear(history.before(x), self._conv)
        return kernels.linear(kernels.linear(centred, self._widen), self._narrow, residual=x)


class _SnakeStage:
    def __init__(self, load: _Loader, at: str, inputs: int, rate: int) -> None:
        self._width = width = inputs // 2
        self._snake = load.snake(f"{at}.block.0", inputs)
        self._upsampler = load.upsampler(f"{at}.block.1", inputs, width, rate, taps=2)
        self._units = [
            (
                load.snake(f"{at}.block.{index}.act1", width),
                load.conv(f"{at}.block.{index}.conv1", width, width, _KERNEL, dilation),
                load.snake(f"{at}.block.{index}.act2", width),
                load.conv(f"{at}.block.{index}.conv2", width, width, 1),
            )
            for index, dilation in enumerate(_DILATIONS, start=2)
        ]

    def __call__(self, kernels: DecodeKernels, x: Tensor, history: _History) -> Tensor:
        x = kernels.linear(history.before_snake(kernels, x, self._snake), self._upsampler)
        x = x.view(len(x), -1, self._width)
        for first_snake, conv, second_snake, mix in self._units:
            y = kernels.linear(history.before_snake(kernels, x, first_snake), conv)
            x = kernels.linear(kernels.snake(y, second_snake), mix, residual=x)
        return x


class Vocoder:
    """A sequence's past is its cache and its history, both of a fixed size. A new history is all zeros."""

    def __init__(self, config: VocoderConfig, weights: Weights, kernels: DecodeKernels) -> None:
        self._kernels = kernels
        self._ring = config.sliding_window + MAX_FRAMES
        load = _Loader(weights)
        latent = config.latent_dim
        width = config.hidden_size
        self._codebooks = _load_codebooks(config, weights)
        self._pre_conv = load.conv("decoder.pre_conv", config.codebook_dim, latent, 3)
        at = "decoder.pre_transformer"
        self._stack = CachedDecoder(config, weights, at, kernels, config.sliding_window, self._ring)
        self._to_stack = take_linear(weights, f"{at}.input_proj", latent, width)
        back = take_linear(weights, f"{at}.output_proj", width, latent)
        self._from_stack = self._stack.head(back.weight, back.bias)
        self._latent_stages = [
            _ConvNextStage(load, f"decoder.upsample.{index}", latent, rate)
            for index, rate in enumerate(config.upsampling_ratios)
        ]
        self._first_conv = load.conv("decoder.decoder.0", latent, config.decoder_dim, _KERNEL)
        self._stages = [
            _SnakeStage(load, f"decoder.decoder.{index + 1}", config.decoder_dim >> index, rate)
            for index, rate in enumerate(config.upsample_rates)
        ]
        count = len(self._stages)
        self._last_snake = load.snake(f"decoder.decoder.{count + 1}", config.decoder_dim >> count)
        last_conv = load.conv(f"decoder.decoder.{count + 2}", config.decoder_dim >> count, 1, _KERNEL)
        self._last_conv = replace(last_conv, fp32=True)
        self._history_sizes = load.history_sizes
        self.history_size = sum(load.history_sizes)

    def new_cache(self) -> Tensor:
        return self._stack.new_cache(self._ring)

    def __call__(self, codes: Tensor, places: Places, histories: Tensor) -> tuple[Tensor, Tensor]:
        """From [sequences, frames, codes] to [sequences, samples], with the sequences' new histories."""
        kernels = self._kernels
        history = _History(iter(histories.split(self._history_sizes, dim=1)))
        x = kernels.linear(history.before(self._codebooks(codes)), self._pre_conv)
        x = self._stack(kernels.linear(x, self._to_stack), places)
        x = kernels.linear(x, self._from_stack)
        for latent_stage in self._latent_stages:
            x = latent_stage(kernels, x, history)
        x = kernels.linear(history.before(x), self._first_conv)
        for stage in self._stages:
            x = stage(kernels, x, history)
        x = kernels.linear(history.before_snake(kernels, x, self._last_snake), self._last_conv)
        return x[..., 0], torch.cat(history.new, dim=1)


def _load_codebooks(config: VocoderConfig, weights: Weights) -> Codebooks:
    """Each table is multiplied by its quantizer's output matrix, once."""
    half = config.codebook_dim // 2
    tables = []
    for name, count in {"rvq_first": 1, "rvq_rest": config.num_quantizers - 1}.items():
        at = f"decoder.quantizer.{name}"
        weights.skip(f"{at}.input_proj.weight", half, config.codebook_dim, 1, required=False)
        out = weights.take(f"{at}.output_proj.weight", config.codebook_dim, half, 1)[..., 0]
        for index in range(count):
            book = f"{at}.vq.layers.{index}._codebook"
            sums = weights.take(f"{book}.embedding_sum", config.codebook_size, half).float()
            usage = weights.take(f"{book}.cluster_usage", config.codebook_size).float()
            tables.append((sums / usage.clamp(min=1e-5)[:, None] @ out.float().T).to(out.dtype))
    return Codebooks(tables)
