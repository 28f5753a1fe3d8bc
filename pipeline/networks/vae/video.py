"""HunyuanImage's autoencoder, a video model: it reads a picture as four frames, and makes four of one.

Its norms see every frame, so all are computed up to the last convolution, which makes only the one we keep.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.networks.vae.autoencoder import Vae
from inkmill.pipeline.networks.vae.config import VideoVaeConfig
from inkmill.pipeline.networks.vae.frames import Conv, Frames, GroupNorm, Residual
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.weights.stored import Weights

Layer = Callable[[Frames], Frames]
_HALVINGS = 4


@dataclass(frozen=True)
class _Source:
    weights: Weights
    kernels: Kernels

    def conv(
        self,
        name: str,
        inputs: int,
        outputs: int,
        frames: int = 1,
        side: int = 3,
        wanted: slice = slice(None),
    ) -> Conv:
        weight = self.weights.take(f"{name}.weight", outputs, inputs, side, side, side)
        return Conv.of(weight, self.weights.take(f"{name}.bias", outputs), frames, wanted)

    def norm(self, name: str, width: int) -> GroupNorm:
        return GroupNorm.load(self.weights, name, width, 1e-6, self.kernels)

    def residual(self, at: str, inputs: int, outputs: int, frames: int = 1) -> Residual:
        return Residual(
            self.norm(f"{at}.norm1", inputs),
            self.conv(f"{at}.conv1", inputs, outputs, frames),
            self.norm(f"{at}.norm2", outputs),
            self.conv(f"{at}.conv2", outputs, outputs, frames),
            None if inputs == outputs else self.conv(f"{at}.nin_shortcut", inputs, outputs, side=1),
        )

    def middle(self, at: str, width: int) -> list[Layer]:
        first = self.residual(f"{at}.block_1", width, width)
        return [first, _Attention(self, f"{at}.attn_1", width), self.residual(f"{at}.block_2", width, width)]


class _Attention:
    """One head, over the one frame that the middle has."""

    def __init__(self, source: _Source, at: str, width: int) -> None:
        self._norm = source.norm(f"{at}.norm", width)
        *self._qkv, self._out = (
            source.conv(f"{at}.{name}", width, width, side=1) for name in ("q", "k", "v", "proj_out")
        )

    def __call__(self, frames: Frames) -> Frames:
        (x,) = frames
        scale, shift = self._norm.factors(frames)
        normed = torch.addcmul(shift, x, scale).to(x.dtype)
        query, key, value = (_biased(conv, normed).flatten(0, 1)[None, None] for conv in self._qkv)
        return [
            x + _biased(self._out, functional.scaled_dot_product_attention(query, key, value).view(x.shape))
        ]


@dataclass(frozen=True)
class _Halve:
    """Each 2x2 pixels of `merged` frames become the channels of one. The shortcut averages its own."""

    conv: Conv
    merged: int

    def __call__(self, frames: Frames) -> Frames:
        x = torch.stack(list(frames))
        convolved = self._folded(torch.stack(list(self.conv(x))) + self.conv.bias.to(x.dtype))
        shortcut = self._folded(x).unflatten(3, (convolved.shape[3], -1)).mean(dim=4)
        return list(convolved + shortcut)

    def _folded(self, x: Tensor) -> Tensor:
        frames, height, width, channels = x.shape
        blocks = x.view(frames // self.merged, self.merged, height // 2, 2, width // 2, 2, channels)
        return blocks.permute(0, 2, 4, 1, 3, 5, 6).flatten(3)


@dataclass(frozen=True)
class _Double:
    """The reverse: a pixel's channels become 2x2 pixels of `split` frames. The shortcut repeats its own."""

    conv: Conv
    split: int
    kernels: Kernels

    def __call__(self, frames: Frames) -> Frames:
        doubled: list[Tensor] = []
        for frame, convolved in zip(frames, self.conv(torch.stack(list(frames))), strict=True):
            height, width, channels = frame.shape
            shortcut = frame.repeat_interleave(convolved.shape[2] // channels, dim=2)
            summed = self.kernels.pixel_sum(convolved, self.conv.bias, shortcut)
            blocks = summed.view(height, width, self.split, 2, 2, -1).permute(2, 0, 3, 1, 4, 5)
            doubled += blocks.reshape(self.split, 2 * height, 2 * width, -1).unbind()
        return doubled


class VideoVae(Vae):
    alpha = False
    patch = 1

    def __init__(self, config: VideoVaeConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = self._config = config
        self.token_channels = latent = config.latent_channels
        self._dtype = kernels.dtype
        source = _Source(weights, kernels)
        narrowest, *_, widest = config.block_out_channels
        frames = config.ffactor_temporal

        self._encoder_in = source.conv("vae.encoder.conv_in", 3, narrowest, frames)
        self._encoder = [*self._down(source), *source.middle("vae.encoder.mid", widest)]
        self._encoder_norm = source.norm("vae.encoder.norm_out", widest)
        self._encoder_out = source.conv("vae.encoder.conv_out", widest, 2 * latent)

        self._decoder_in = source.conv("vae.decoder.conv_in", latent, widest)
        self._decoder = [*source.middle("vae.decoder.mid", widest), *self._up(source)]
        self._decoder_norm = source.norm("vae.decoder.norm_out", narrowest)
        self._decoder_out = source.conv("vae.decoder.conv_out", narrowest, 3, frames, wanted=slice(-1, None))
        weights.finish()

    def encode(self, pixels: Tensor) -> Tensor:
        """The mean of the latents' distribution, so that a picture's latents can be cached."""
        config = self._config
        picture = (pixels[..., :3] / 127.5 - 1).to(self._dtype)
        copies = picture.repeat(config.ffactor_temporal, 1, 1, 1)
        frames: Frames = [frame + self._encoder_in.bias.to(self._dtype) for frame in self._encoder_in(copies)]
        for layer in self._encoder:
            frames = layer(frames)
        (convolved,) = self._encoder_out(self._encoder_norm(frames))
        shortcut = frames[0].float().unflatten(2, (convolved.shape[2], -1)).mean(dim=3)
        mean: Tensor = (convolved + self._encoder_out.bias + shortcut)[..., : config.latent_channels]
        return (mean.flatten(0, 1) - (config.shift_factor or 0)) * (config.scaling_factor or 1)

    def decode(self, tokens: Tensor, size: Size) -> Tensor:
        config = self._config
        latents = tokens / (config.scaling_factor or 1) + (config.shift_factor or 0)
        x = latents.view(*size.grid, -1).to(self._dtype)
        shortcut = x.repeat_interleave(config.block_out_channels[-1] // config.latent_channels, dim=2)
        frames: Frames = [_biased(self._decoder_in, x) + shortcut]
        for layer in self._decoder:
            frames = layer(frames)
        (last,) = self._decoder_out(self._decoder_norm(frames))
        return functional.pad(last + self._decoder_out.bias, (0, 1), value=1)

    def _down(self, source: _Source) -> Iterator[Layer]:
        """The last halvings of the picture halve the frames too."""
        config = self._config
        frames: int = config.ffactor_temporal
        for level, width in enumerate(config.block_out_channels):
            at = f"vae.encoder.down.{level}"
            for index in range(config.layers_per_block):
                yield source.residual(f"{at}.block.{index}", width, width, frames)
            if level < _HALVINGS:
                merged = 2 if frames == 2 ** (_HALVINGS - level) else 1
                outputs = config.block_out_channels[level + 1] // (4 * merged)
                yield _Halve(source.conv(f"{at}.downsample.conv", width, outputs, frames), merged)
                frames //= merged

    def _up(self, source: _Source) -> Iterator[Layer]:
        config = self._config
        widths = config.block_out_channels[::-1]
        frames = 1
        for level, width in enumerate(widths):
            at = f"vae.decoder.up.{level}"
            for index in range(config.layers_per_block + 1):
                yield source.residual(f"{at}.block.{index}", width, width, frames)
            if level < _HALVINGS:
                split = 2 if frames < config.ffactor_temporal else 1
                conv = source.conv(f"{at}.upsample.conv", width, 4 * split * widths[level + 1], frames)
                yield _Double(conv, split, source.kernels)
                frames *= split


def _biased(conv: Conv, frame: Tensor) -> Tensor:
    return conv(frame[None])[0] + conv.bias.to(frame.dtype)
