"""The configuration files that every picture family's checkpoint has. No torch here."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from inkmill.pipeline.checkpoint import Checkpoint


class ConfigFile(BaseModel):
    """A JSON file of a checkpoint. A missing key means what its library assumes, and others are ignored."""

    model_config = ConfigDict(frozen=True)


class BlocksConfig(ConfigFile):
    """The dimensions that every family's transformer has. A subclass gives them its own defaults."""

    num_layers: PositiveInt
    num_attention_heads: PositiveInt
    attention_head_dim: PositiveInt = 128
    axes_dims_rope: tuple[int, int, int] = (16, 56, 56)
    in_channels: PositiveInt = 64

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @model_validator(mode="after")
    def _rotation_covers_a_head(self) -> Self:
        if sum(self.axes_dims_rope) != self.attention_head_dim:
            raise ValueError("its axes_dims_rope should add up to attention_head_dim")
        return self


class SchedulerConfig(ConfigFile):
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

    def with_shift(self, shift: float | None) -> "SchedulerConfig":
        """This scheduler with a job's fixed shift, if it has one, in place of its own spacing."""
        if shift is None:
            return self
        return SchedulerConfig(
            shift=shift, num_train_timesteps=self.num_train_timesteps, invert_sigmas=self.invert_sigmas
        )


class ModelIndex(ConfigFile):
    """model_index.json, which names the checkpoint's pipeline in diffusers."""

    pipeline: str = Field(alias="_class_name")
    sample_sigmas: tuple[float, ...] | None = Field(None, min_length=1)  # a distilled checkpoint's schedule


class Defaults(ConfigFile):
    resolution: PositiveInt = 1024
    num_inference_steps: PositiveInt = 40
    true_cfg_scale: float = 1.0


class Extras(ConfigFile):
    """inkmill.json: what a checkpoint may say of itself beyond the published layout."""

    format: Literal[1] = 1
    description: str | None = None
    examples: tuple[str, ...] = ()  # prompts to try
    writes: bool = True  # whether its encoder is a language model worth listening to
    defaults: Defaults = Defaults()

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Extras":
        return checkpoint.read("inkmill.json", cls) if checkpoint.has("inkmill.json") else cls()
