"""A checkpoint's dimensions, schedule and defaults. A missing key means what its library assumes."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.errors import SetupError

TOKEN_PIXELS = 16  # the side of the square that one latent token covers
SLOT_PIXELS = 32  # and one of the encoder's vision slots, so every size is a multiple of it
MAX_POSITIONS = 8192


class _File(BaseModel):
    model_config = ConfigDict(frozen=True)


class TransformerConfig(_File):
    num_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    attention_head_dim: PositiveInt = 128
    axes_dims_rope: tuple[int, int, int] = (16, 56, 56)
    mlp_ratio: PositiveInt = 3
    in_channels: PositiveInt = 64
    context_in_dim: PositiveInt = 4096
    eps: float = 1e-6
    patch_size: Literal[1] = 1
    causal_condition: Literal[True] = True  # without it the prefix would change at every step

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def hidden(self) -> int:
        return self.width * self.mlp_ratio

    @property
    def block_parameters(self) -> int:
        return self.num_layers * self.width * (4 * self.width + 3 * self.hidden)

    @model_validator(mode="after")
    def _rotation_covers_a_head(self) -> Self:
        if sum(self.axes_dims_rope) != self.attention_head_dim:
            raise ValueError("its axes_dims_rope should add up to attention_head_dim")
        return self


class VaeConfig(_File):
    base_dim: PositiveInt = 96
    decoder_base_dim: PositiveInt | None = 144
    z_dim: PositiveInt = 64
    dim_mult: tuple[int, ...] = Field((1, 2, 4, 8, 8), min_length=5, max_length=5)  # four halvings make 16x
    num_res_blocks: PositiveInt = 2
    temperal_downsample: tuple[bool, ...] = Field((False, True, True, True), min_length=4)
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    in_channels: Literal[4] = 4
    out_channels: Literal[4] = 4
    is_residual: Literal[True] = True
    patch_size: Literal[1] | None = None


class SchedulerConfig(_File):
    num_train_timesteps: PositiveInt = 1000
    shift: float = 1.0
    use_dynamic_shifting: bool = False
    time_shift_type: Literal["exponential", "linear"] = "exponential"
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: int = 256
    max_image_seq_len: int = 4096
    shift_terminal: float | None = None
    invert_sigmas: bool = False
    use_karras_sigmas: bool = False
    use_exponential_sigmas: bool = False
    use_beta_sigmas: Literal[False] = False
    stochastic_sampling: Literal[False] = False


class LanguageConfig(_File):
    """What sizing and the kernels need of the encoder's configuration; transformers reads the whole."""

    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22016
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 32
    head_dim: PositiveInt = 128
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False

    @property
    def shared_heads(self) -> int:
        """How many heads of queries share each of keys and values."""
        return self.num_attention_heads // self.num_key_value_heads

    @property
    def layer_parameters(self) -> int:
        attention = 2 * self.head_dim * (self.num_attention_heads + self.num_key_value_heads)
        return self.num_hidden_layers * self.hidden_size * (attention + 3 * self.intermediate_size)


class Defaults(_File):
    resolution: PositiveInt = 1024
    num_inference_steps: PositiveInt = 40
    true_cfg_scale: float = 4.0


class _Extras(_File):
    """inkmill.json: what a checkpoint may say of itself beyond the published layout."""

    format: Literal[1] = 1
    description: str = "Qwen-Image-2.1: text to image, and edits from reference images, in RGBA."
    examples: tuple[str, ...] = ()
    writes: bool = True
    defaults: Defaults = Defaults()


class _Index(_File):
    pipeline: Literal["QwenImage21Pipeline"] = Field(alias="_class_name")
    sample_sigmas: tuple[float, ...] | None = Field(None, min_length=1)


class _Encoder(_File):
    text_config: LanguageConfig


class _ImageProcessor(_File):
    min_pixels: int | None = None
    size: dict[str, int | None] | None = None

    @property
    def least_pixels(self) -> int:
        size = self.size or {}
        return self.min_pixels or size.get("shortest_edge") or size.get("min_pixels") or 56 * 56


class _Processor(_File):
    image_processor: _ImageProcessor | None = None


@dataclass(frozen=True)
class Config:
    transformer: TransformerConfig
    vae: VaeConfig
    scheduler: SchedulerConfig
    language: LanguageConfig
    sample_sigmas: tuple[float, ...] | None  # a distilled checkpoint's own schedule
    least_reference_pixels: int  # what the vision processor takes without enlarging it
    defaults: Defaults
    description: str
    examples: tuple[str, ...]  # prompts to try
    writes: bool  # whether its encoder is a language model worth listening to

    @property
    def least_resolution(self) -> int:
        return max(SLOT_PIXELS, math.ceil(math.sqrt(self.least_reference_pixels)))

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Config":
        index = checkpoint.read("model_index.json", _Index)
        extras = checkpoint.read("inkmill.json", _Extras) if checkpoint.has("inkmill.json") else _Extras()
        config = cls(
            transformer=checkpoint.read("transformer/config.json", TransformerConfig),
            vae=checkpoint.read("vae/config.json", VaeConfig),
            scheduler=checkpoint.read("scheduler/scheduler_config.json", SchedulerConfig),
            language=checkpoint.read("text_encoder/config.json", _Encoder).text_config,
            sample_sigmas=index.sample_sigmas,
            least_reference_pixels=_image_processor(checkpoint).least_pixels,
            defaults=extras.defaults,
            description=extras.description,
            examples=extras.examples,
            writes=extras.writes,
        )
        channels = (config.transformer.in_channels, config.vae.z_dim, len(config.vae.latents_mean))
        if len({*channels, len(config.vae.latents_std)}) > 1:
            raise SetupError(
                f"In the model {checkpoint.source}, the transformer's in_channels and the VAE's z_dim, "
                "latents_mean and latents_std disagree on the number of latent channels."
            )
        return config


def _image_processor(checkpoint: Checkpoint) -> _ImageProcessor:
    nested = "processor/processor_config.json"
    if checkpoint.has(nested) and (found := checkpoint.read(nested, _Processor).image_processor):
        return found
    return checkpoint.read("processor/preprocessor_config.json", _ImageProcessor)
