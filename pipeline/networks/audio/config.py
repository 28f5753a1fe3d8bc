"""The audio networks' dimensions. The defaults are those of their makers' code. No torch here."""

from typing import Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

from inkmill.pipeline.networks.language.config import DecoderConfig


class SpeakerConfig(BaseModel):
    mel_dim: Literal[128] = 128
    sample_rate: Literal[24_000] = 24_000
    enc_dim: PositiveInt = 1024
    enc_channels: list[int] = [512, 512, 512, 512, 1536]
    enc_kernel_sizes: list[int] = [5, 3, 3, 3, 1]
    enc_dilations: list[int] = [1, 2, 3, 4, 1]
    enc_attention_channels: PositiveInt = 128
    enc_res2net_scale: PositiveInt = 8
    enc_se_channels: PositiveInt = 128


class VocoderConfig(DecoderConfig):
    query_key_norm = False
    layer_scale = True

    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 16
    num_hidden_layers: PositiveInt = 8
    num_key_value_heads: PositiveInt = 16
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt = 72
    codebook_size: PositiveInt = 2048
    codebook_dim: PositiveInt
    num_quantizers: PositiveInt = 16
    latent_dim: PositiveInt = 1024
    decoder_dim: PositiveInt = 1536
    upsampling_ratios: tuple[int, ...] = (2, 2)
    upsample_rates: tuple[int, ...] = (8, 5, 4, 3)


class MimiConfig(BaseModel):
    num_filters: PositiveInt = 64
    upsampling_ratios: list[int] = [8, 6, 5, 4]
    num_residual_layers: PositiveInt = 1
    dilation_growth_rate: PositiveInt = 2
    compress: PositiveInt = 2
    kernel_size: PositiveInt = 7
    last_kernel_size: PositiveInt = 3
    residual_kernel_size: PositiveInt = 3
    hidden_size: PositiveInt = 512
    intermediate_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 8
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt | None = None
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10_000
    codebook_size: PositiveInt = 2048
    codebook_dim: PositiveInt = 256
    num_quantizers: PositiveInt = 32
    num_semantic_quantizers: PositiveInt = 1
    hidden_act: Literal["gelu"] = "gelu"
    pad_mode: Literal["constant"] = "constant"
    use_causal_conv: Literal[True] = True
    use_conv_shortcut: Literal[False] = False
