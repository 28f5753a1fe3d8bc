"""The dimensions of Qwen2.5-VL and Qwen3-VL. A missing key means what it does to transformers."""

import math
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt, model_validator

from inkmill.pipeline.checkpoint import Checkpoint, ConfigFile
from inkmill.pipeline.networks.language.config import LanguageConfig
from inkmill.pipeline.pictures.sizes import Size


class Qwen3LanguageConfig(LanguageConfig):
    query_key_norm = True

    vocab_size: PositiveInt = 151936
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22016
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 32
    head_dim: PositiveInt = 128
    rope_theta: float = 500_000
    mrope_section: tuple[int, int, int] = (24, 20, 20)

    @property
    def frequency_axes(self) -> list[int]:
        """The three axes take turns, until the rows' and the columns' sections are used up."""
        pairs = range(self.head_dim // 2)
        return [pair % 3 if pair // 3 < self.mrope_section[pair % 3] else 0 for pair in pairs]


class Qwen25LanguageConfig(LanguageConfig):
    qkv_bias = True

    vocab_size: PositiveInt = 152064
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1_000_000
    mrope_section: tuple[int, int, int] = (16, 24, 24)

    @property
    def frequency_axes(self) -> list[int]:
        return [axis for axis, count in enumerate(self.mrope_section) for _ in range(count)]


class _Tower(ConfigFile):
    depth: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt = 16
    out_hidden_size: PositiveInt = 3584
    patch_size: PositiveInt
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: Literal[2] = 2
    in_channels: Literal[3] = 3

    @property
    def slot_pixels(self) -> int:
        """The side of the square that becomes one of the language model's tokens."""
        return self.patch_size * self.spatial_merge_size


class Qwen3Tower(_Tower):
    depth: PositiveInt = 27
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Qwen25Tower(_Tower):
    depth: PositiveInt = 32
    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    patch_size: PositiveInt = 14
    hidden_act: Literal["silu"] = "silu"
    window_size: PositiveInt = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)


class Qwen3Config(ConfigFile):
    language_prefix: ClassVar[str] = "model.language_model"

    model_type: Literal["qwen3_vl"]
    text_config: Qwen3LanguageConfig
    vision_config: Qwen3Tower = Qwen3Tower()
    tie_word_embeddings: bool = False


class Qwen25Config(ConfigFile):
    language_prefix: ClassVar[str] = "model"

    model_type: Literal["qwen2_5_vl"]
    text_config: Qwen25LanguageConfig
    vision_config: Qwen25Tower = Qwen25Tower()
    tie_word_embeddings: bool = False

    @model_validator(mode="before")
    @classmethod
    def _older_files_are_flat(cls, values: Any) -> Any:
        return {"text_config": values} | values if isinstance(values, dict) else values


EncoderConfig = Qwen3Config | Qwen25Config


class ImageProcessor(ConfigFile):
    """How a picture's bytes become the vision tower's input."""

    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    min_pixels: int | None = None
    max_pixels: int | None = None
    size: dict[str, int | None] | None = None

    @property
    def least_pixels(self) -> int:
        size = self.size or {}
        return self.min_pixels or size.get("shortest_edge") or size.get("min_pixels") or 56 * 56

    @property
    def most_pixels(self) -> int:
        size = self.size or {}
        return self.max_pixels or size.get("longest_edge") or size.get("max_pixels") or 28 * 28 * 1280

    def fit(self, size: Size, slot_pixels: int) -> Size:
        """The nearest size in whole slots that is within the bounds, rounded as the model was trained."""
        slots = [round(side / slot_pixels) for side in size]
        pixels = math.prod(slots) * slot_pixels**2
        if pixels > self.most_pixels:
            shrink = math.sqrt(size.pixels / self.most_pixels)
            slots = [max(1, math.floor(side / shrink / slot_pixels)) for side in size]
        elif pixels < self.least_pixels:
            growth = math.sqrt(self.least_pixels / size.pixels)
            slots = [math.ceil(side * growth / slot_pixels) for side in size]
        return Size(*(count * slot_pixels for count in slots))

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ImageProcessor":
        nested = "processor/processor_config.json"
        if checkpoint.has(nested):
            found = checkpoint.read(nested, _Processor).image_processor
            if found:
                return found
        return checkpoint.read("processor/preprocessor_config.json", cls)


class _Processor(ConfigFile):
    image_processor: ImageProcessor | None = None


class SiglipConfig(ConfigFile):
    """The defaults are those of the so400m size."""

    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_hidden_layers: PositiveInt = 27
    num_attention_heads: PositiveInt = 16
    num_patches: PositiveInt = 256  # in its table of positions
    patch_size: PositiveInt = 16
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class SiglipProcessor(ConfigFile):
    max_num_patches: PositiveInt = 256
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    resample: Literal[2] = 2  # bilinear
