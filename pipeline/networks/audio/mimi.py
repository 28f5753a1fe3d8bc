"""Mimi's encoder, which turns a recording into codes."""

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.decode.plain import rotary_frequencies, rotate
from inkmill.pipeline.networks.audio.config import MimiConfig
from inkmill.pipeline.weights.stored import Weights


class _Conv:
    """A causal convolution over [channels, time]. A last, partial stride still gives an output."""

    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, int, int], stride: int = 1, dilation: int = 1
    ) -> None:
        self._weight = weights.take(f"{name}.conv.weight", *shape)
        self._bias = weights.take(f"{name}.conv.bias", shape[0])
        self._stride = stride
        self._dilation = dilation

    def __call__(self, x: Tensor) -> Tensor:
        before = (self._weight.shape[-1] - 1) * self._dilation + 1 - self._stride
        x = functional.pad(x, (before, -x.shape[-1] % self._stride))
        return functional.conv1d(x, self._weight, self._bias, self._stride, dilation=self._dilation)


class _Layer:
    """A transformer layer over [time, channels]. As in the makers' code, it attends to the whole past."""

    def __init__(self, config: MimiConfig, weights: Weights, at: str) -> None:
        width = config.hidden_size
        self._eps = config.norm_eps
        self._head = config.head_dim or width // config.num_attention_heads
        self._frequencies = rotary_frequencies(config.rope_theta, self._head)
        queries = self._head * config.num_attention_heads
        keys = self._head * config.num_key_value_heads
        sides = {"q": queries, "k": keys, "v": keys}
        self._qkv = [
            weights.take(f"{at}.self_attn.{side}_proj.weight", rows, width) for side, rows in sides.items()
        ]
        self._out = weights.take(f"{at}.self_attn.o_proj.weight", width, queries)
        self._widen = weights.take(f"{at}.mlp.fc1.weight", config.intermediate_size, width)
        self._narrow = weights.take(f"{at}.mlp.fc2.weight", width, config.intermediate_size)
        self._scales = [
            weights.take(f"{at}.{name}_layer_scale.scale", width) for name in ("self_attn", "mlp")
        ]
        self._norms = [
            (weights.take(f"{at}.{name}.weight", width), weights.take(f"{at}.{name}.bias", width))
            for name in ("input_layernorm", "post_attention_layernorm")
        ]

    def __call__(self, x: Tensor) -> Tensor:
        normed = functional.layer_norm(x, x.shape[-1:], *self._norms[0], self._eps)
        query, key, value = (
            functional.linear(normed, weight).view(len(x), -1, self._head).transpose(0, 1)
            for weight in self._qkv
        )
        angles = (torch.arange(len(x))[:, None] * self._frequencies).to(x.device)
        attended = functional.scaled_dot_product_attention(
            rotate(query, angles), rotate(key, angles), value, is_causal=True, enable_gqa=True
        )
        x = x + self._scales[0] * functional.linear(attended.transpose(0, 1).flatten(1), self._out)
        normed = functional.layer_norm(x, x.shape[-1:], *self._norms[1], self._eps)
        widened = functional.gelu(functional.linear(normed, self._widen))
        return x + self._scales[1] * functional.linear(widened, self._narrow)


class _Quantizer:
    """Each codebook in turn takes the nearest vector to what the ones before it have left over."""

    def __init__(self, config: MimiConfig, weights: Weights, at: str, stored: int, used: int) -> None:
        self._narrow = None
        if config.codebook_dim != config.hidden_size:
            self._narrow = weights.take(f"{at}.input_proj.weight", config.codebook_dim, config.hidden_size, 1)
            weights.skip(f"{at}.output_proj.weight", config.hidden_size, config.codebook_dim, 1)
        tables = []
        for book in (f"{at}.layers.{index}.codebook" for index in range(stored)):
            weights.skip(f"{book}.initialized", 1, required=False)
            sums = weights.take(f"{book}.embed_sum", config.codebook_size, config.codebook_dim)
            usage = weights.take(f"{book}.cluster_usage", config.codebook_size)
            tables.append(sums / usage.clamp(min=1e-5)[:, None])
        self._tables = tables[:used]

    def __call__(self, x: Tensor) -> list[Tensor]:
        rest = (x if self._narrow is None else functional.conv1d(x, self._narrow)).T
        codes = []
        for table in self._tables:
            codes.append(torch.cdist(rest, table).argmin(dim=1))
            rest = rest - table[codes[-1]]
        return codes


class MimiEncoder:
    """`weights` are in fp32, since rounding would often make another codebook entry the nearest.

    Their names begin with `prefix`, and a frame gets the first `codes` of its codes.
    """

    def __init__(self, config: MimiConfig, weights: Weights, prefix: str, codes: int) -> None:
        at = f"{prefix}encoder.layers"
        width = config.num_filters
        self._first = _Conv(weights, f"{at}.0", (width, 1, config.kernel_size))
        self._stages = []
        index = 1  # the checkpoint's numbers count the activations too
        for ratio in reversed(config.upsampling_ratios):
            narrow = width // config.compress
            blocks = []
            for depth in range(config.num_residual_layers):
                block = f"{at}.{index}.block"
                dilation = config.dilation_growth_rate**depth
                first = _Conv(
                    weights, f"{block}.1", (narrow, width, config.residual_kernel_size), 1, dilation
                )
                blocks.append((first, _Conv(weights, f"{block}.3", (width, narrow, 1))))
                index += 1
            self._stages.append(
                (blocks, _Conv(weights, f"{at}.{index + 1}", (2 * width, width, 2 * ratio), ratio))
            )
            index += 2
            width *= 2
        self._last = _Conv(weights, f"{at}.{index + 1}", (config.hidden_size, width, config.last_kernel_size))
        self._layers = [
            _Layer(config, weights, f"{prefix}encoder_transformer.layers.{number}")
            for number in range(config.num_hidden_layers)
        ]
        self._halve = weights.take(
            f"{prefix}downsample.conv.weight", config.hidden_size, config.hidden_size, 4
        )
        semantic = config.num_semantic_quantizers
        stored = config.num_quantizers - semantic
        used = codes - semantic
        self._quantizers = [
            _Quantizer(
                config, weights, f"{prefix}quantizer.semantic_residual_vector_quantizer", semantic, semantic
            ),
            _Quantizer(
                config, weights, f"{prefix}quantizer.acoustic_residual_vector_quantizer", stored, used
            ),
        ]

    def __call__(self, samples: Tensor) -> Tensor:
        """The codes, as [frames, codes]."""
        x = self._first(samples[None])
        for blocks, shorten in self._stages:
            for first, second in blocks:
                x = x + second(functional.elu(first(functional.elu(x))))
            x = shorten(functional.elu(x))
        x = self._last(functional.elu(x)).T
        for layer in self._layers:
            x = layer(x)
        x = functional.pad(x.T, (2, len(x) % 2), mode="replicate")
        x = functional.conv1d(x, self._halve, stride=2)
        return torch.stack([codes for quantizer in self._quantizers for codes in quantizer(x)], dim=1)
