"""The speaker encoder (ECAPA-TDNN), which sums up a recording's voice in one vector.

Activations are [channels, time].
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.networks.audio.config import SpeakerConfig
from inkmill.pipeline.weights.stored import Weights

_WINDOW = 1024
_HOP = 256


class _Conv:
    """It keeps the length, by mirroring the ends."""

    def __init__(
        self, weights: Weights, name: str, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1
    ) -> None:
        self.weight = weights.take(f"speaker_encoder.{name}.weight", outputs, inputs, kernel).float()
        self._bias = weights.take(f"speaker_encoder.{name}.bias", outputs).float()
        self._dilation = dilation

    def __call__(self, x: Tensor) -> Tensor:
        reach = (self.weight.shape[-1] - 1) * self._dilation
        x = functional.pad(x, (reach // 2, reach - reach // 2), mode="reflect")
        return functional.conv1d(x, self.weight, self._bias, dilation=self._dilation)


class _Block:
    """Res2Net's chain over groups of channels, and then a gate on each channel."""

    def __init__(self, config: SpeakerConfig, weights: Weights, index: int) -> None:
        at = f"blocks.{index}"
        inputs, width = config.enc_channels[index - 1 : index + 1]
        group = width // config.enc_res2net_scale
        kernel = config.enc_kernel_sizes[index]
        dilation = config.enc_dilations[index]
        self._first = _Conv(weights, f"{at}.tdnn1.conv", inputs, width)
        self._chain = [
            _Conv(weights, f"{at}.res2net_block.blocks.{link}.conv", group, group, kernel, dilation)
            for link in range(config.enc_res2net_scale - 1)
        ]
        self._last = _Conv(weights, f"{at}.tdnn2.conv", width, width)
        self._squeeze = _Conv(weights, f"{at}.se_block.conv1", width, config.enc_se_channels)
        self._excite = _Conv(weights, f"{at}.se_block.conv2", config.enc_se_channels, width)

    def __call__(self, x: Tensor) -> Tensor:
        first, *groups = self._first(x).relu().chunk(len(self._chain) + 1)
        outputs = [first]
        carried = torch.zeros_like(first)
        for conv, group in zip(self._chain, groups, strict=True):
            carried = conv(group + carried).relu()
            outputs.append(carried)
        y = self._last(torch.cat(outputs)).relu()
        return x + y * self._excite(self._squeeze(y.mean(dim=1, keepdim=True)).relu()).sigmoid()


class SpeakerEncoder:
    """Turns a recording's samples into its speaker's vector."""

    def __init__(self, config: SpeakerConfig, weights: Weights) -> None:
        channels = config.enc_channels
        kernels = config.enc_kernel_sizes
        dilations = config.enc_dilations
        width = channels[-1]
        self._first = _Conv(weights, "blocks.0.conv", config.mel_dim, channels[0], kernels[0], dilations[0])
        self._blocks = [_Block(config, weights, index) for index in range(1, len(channels) - 1)]
        self._merge = _Conv(weights, "mfa.conv", width, width, kernels[-1], dilations[-1])
        self._query = _Conv(weights, "asp.tdnn.conv", 3 * width, config.enc_attention_channels)
        self._score = _Conv(weights, "asp.conv", config.enc_attention_channels, width)
        self._out = _Conv(weights, "fc", 2 * width, config.enc_dim)
        self._filters = mel_filters(config.mel_dim, config.sample_rate).to(self._out.weight)

    def __call__(self, samples: Tensor) -> Tensor:
        x = self._first(self._mel_spectrogram(samples)).relu()
        outputs = []
        for block in self._blocks:
            x = block(x)
            outputs.append(x)
        x = self._merge(torch.cat(outputs)).relu()
        overall = _statistics(x, torch.full_like(x, 1 / x.shape[1])).expand(-1, x.shape[1])
        attention = self._score(self._query(torch.cat([x, overall])).relu().tanh()).softmax(dim=1)
        return self._out(_statistics(x, attention))[:, 0]

    def _mel_spectrogram(self, samples: Tensor) -> Tensor:
        margin = (_WINDOW - _HOP) // 2
        padded = functional.pad(samples[None], (margin, margin), mode="reflect")[0]
        window = torch.hann_window(_WINDOW, device=samples.device)
        spectrum = torch.stft(padded, _WINDOW, _HOP, window=window, center=False, return_complex=True)
        magnitudes = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
        return (self._filters @ magnitudes).clamp(min=1e-5).log()


def mel_filters(bands: int, rate: int) -> Tensor:
    """Triangles of equal area, [bands, frequencies], on Slaney's scale: linear to 1 kHz, then logarithmic."""
    knee_mels = 15
    growth = math.log(6.4) / 27
    mels = torch.linspace(0, knee_mels + math.log(rate / 2000) / growth, bands + 2, dtype=torch.float64)
    hertz = 1000 * torch.where(mels < knee_mels, mels / knee_mels, torch.exp((mels - knee_mels) * growth))
    low, middle, high = hertz.unfold(0, bands, 1)[..., None]
    frequencies = torch.linspace(0, rate / 2, _WINDOW // 2 + 1, dtype=torch.float64)
    rising = (frequencies - low) / (middle - low)
    falling = (high - frequencies) / (high - middle)
    return torch.minimum(rising, falling).clamp(min=0).mul(2 / (high - low))


def _statistics(x: Tensor, shares: Tensor) -> Tensor:
    """Each channel's weighted mean over time, and below those its deviation."""
    mean = (shares * x).sum(dim=1, keepdim=True)
    variance = (shares * (x - mean).square()).sum(dim=1, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()])
