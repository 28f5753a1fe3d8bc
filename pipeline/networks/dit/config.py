"""The dimensions of a diffusion transformer, by diffusers' names. No torch here."""

from typing import Self

from pydantic import PositiveInt, model_validator

from inkmill.pipeline.checkpoint import ConfigFile


class BlocksConfig(ConfigFile):
    """A subclass gives the defaults, and says how many rotary axes it has."""

    num_layers: PositiveInt
    num_attention_heads: PositiveInt
    attention_head_dim: PositiveInt
    axes_dims_rope: tuple[int, ...]
    in_channels: PositiveInt

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @model_validator(mode="after")
    def _rotation_covers_a_head(self) -> Self:
        if sum(self.axes_dims_rope) != self.attention_head_dim:
            raise ValueError("its axes_dims_rope should add up to attention_head_dim")
        return self
