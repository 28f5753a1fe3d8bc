"""The decoder for models that advance many sequences by a few rows each, as speech does."""

from torch import Tensor

from inkmill.pipeline.kernels.decode.plain import Attention, DecodeKernels, Linear, rotary_frequencies
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.networks.language.config import DecoderConfig
from inkmill.pipeline.networks.language.decoder import Decoder
from inkmill.pipeline.networks.language.passes import DecodePass
from inkmill.pipeline.networks.matrices import MatrixLoader
from inkmill.pipeline.weights.stored import Weights


class CachedDecoder:
    """A query sees the last `window` keys, in a cache that is overwritten after `ring` positions."""

    def __init__(
        self, config: DecoderConfig, weights: Weights, at: str, kernels: DecodeKernels, window: int, ring: int
    ) -> None:
        self._config = config
        self._kernels = kernels
        self._final_gain = weights.take(f"{at}.norm.weight", config.hidden_size)
        device = self._final_gain.device
        as_stored = PlainKernels(self._final_gain.dtype, config.head_dim, config.rms_norm_eps)
        self._decoder = Decoder(config, MatrixLoader(weights, device, as_stored), at, folded=True)
        self._attention = Attention(
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            rotary_frequencies(config.rope_theta, config.head_dim).to(device),
            config.rms_norm_eps,
            window,
            ring,
        )

    def __call__(self, x: Tensor, places: Places, offset: int = 0) -> Tensor:
        """The last layer's output, before the final norm, which belongs to `head`."""
        return self._decoder(x, DecodePass(self._kernels, self._attention, places, offset))

    def head(self, weight: Tensor, bias: Tensor | None = None, fp32: bool = False) -> Linear:
        """The final norm, and then a product."""
        return Linear(weight * self._final_gain, bias, norm_eps=self._config.rms_norm_eps, fp32=fp32)

    def new_cache(self, positions: int) -> Tensor:
        return self._final_gain.new_empty(positions, *self._config.cache_row)
