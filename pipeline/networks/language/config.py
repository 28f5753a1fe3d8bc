"""A decoder's dimensions, by the names in its config.json. No torch here."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

MAX_TOP_K = 2048  # Tokens are drawn from at most this many of the likeliest.


def _share_of_the_width(fields: dict[str, Any]) -> int:
    return int(fields["hidden_size"] // fields["num_attention_heads"])


class DecoderConfig(BaseModel):
    """Llama's design. A subclass has its own model's defaults, and says what that model adds."""

    model_config = ConfigDict(frozen=True)

    query_key_norm: ClassVar[bool] = False
    qkv_bias: ClassVar[bool] = False
    layer_scale: ClassVar[bool] = False  # Whether each channel of a sublayer's result has a learned factor.

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt = Field(default_factory=_share_of_the_width)
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000
    rope_type: Literal["default"] = "default"
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    use_sliding_window: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, values: Any) -> Any:
        """Transformers 4 keeps the rotary settings in `rope_scaling`, and 5 in `rope_parameters`."""
        if not isinstance(values, dict):
            return values
        values = values | (values.get("rope_scaling") or {}) | (values.get("rope_parameters") or {})
        return {name: value for name, value in values.items() if value is not None}

    @property
    def shared_heads(self) -> int:
        """How many heads of queries share each head of keys and values."""
        return self.num_attention_heads // self.num_key_value_heads

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.num_key_value_heads * self.head_dim

    @property
    def cache_row(self) -> tuple[int, int, int, int]:
        """The shape of one position's keys and values."""
        return self.num_hidden_layers, 2, self.num_key_value_heads, self.head_dim

    @property
    def layer_parameters(self) -> int:
        """Those of all the layers' matrices."""
        columns = 2 * (self.query_width + self.key_width) + 3 * self.intermediate_size
        return self.num_hidden_layers * self.hidden_size * columns


class LanguageConfig(DecoderConfig):
    """A decoder with a vocabulary."""

    vocab_size: PositiveInt

    @property
    def frequency_axes(self) -> list[int]:
        """The axis of a position (time, row or column) that each rotary frequency follows."""
        return [0] * (self.head_dim // 2)
