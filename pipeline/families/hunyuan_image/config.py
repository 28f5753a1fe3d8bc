"""What a HunyuanImage checkpoint says of itself. A missing key has its published value. No torch here."""

from functools import cached_property
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from inkmill.pipeline.checkpoint import ConfigFile
from inkmill.pipeline.networks.language.config import LanguageConfig
from inkmill.pipeline.networks.vae.config import VideoVaeConfig
from inkmill.pipeline.networks.vision.config import SiglipConfig, SiglipProcessor
from inkmill.pipeline.pictures.sizes import TOKEN_PIXELS, Size

BotTask = Literal["think", "recaption", "think_recaption", "vanilla"]
SystemPrompt = Literal["en_unified", "en_recaption", "en_think_recaption", "en_vanilla", "dynamic", "custom"]
# The makers add these as they are, whatever the base size.
_EXTRA_SIZES = (Size(768, 1024), Size(720, 1280), Size(1024, 768), Size(1280, 720))
_PER_LAYER = ("num_experts", "moe_topk", "moe_intermediate_size", "num_shared_expert")


class AlignerConfig(ConfigFile):
    projector_type: Literal["mlp_gelu"] = "mlp_gelu"
    depth: PositiveInt = 2


class ModelConfig(LanguageConfig):
    query_key_norm = True

    vocab_size: PositiveInt = 133_120
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 22_800
    rope_type: Literal["2d"] = "2d"  # type: ignore[assignment]

    # Each of these has one entry for every layer.
    num_experts: tuple[PositiveInt, ...] = (64,) * 32
    moe_topk: tuple[PositiveInt, ...] = (8,) * 32
    moe_intermediate_size: tuple[PositiveInt, ...] = (3072,) * 32
    num_shared_expert: tuple[NonNegativeInt, ...] = (1,) * 32

    image_base_size: int = Field(1024, ge=256, multiple_of=256)
    patch_embed_hidden_dim: PositiveInt = 1024
    cfg_distilled: bool = False  # The scale of guidance is an input, and a step is one pass.
    use_meanflow: bool = False  # The next step's time is an input.
    vae: VideoVaeConfig = VideoVaeConfig()
    vit: SiglipConfig = SiglipConfig()
    vit_processor: SiglipProcessor = SiglipProcessor(max_num_patches=1024)
    vit_aligner: AlignerConfig = AlignerConfig()

    use_mixed_mlp_moe: Literal[True] = True
    use_qk_norm: Literal[True] = True
    moe_layer_num_skipped: Literal[0] = 0
    mlp_bias: Literal[False] = False
    norm_type: Literal["rms", "hf_rms"] = "rms"
    patch_size: Literal[1] = 1
    cond_image_type: Literal["vae_vit"] = "vae_vit"
    cond_token_attn_type: Literal["joint_full"] = "joint_full"

    @model_validator(mode="before")
    @classmethod
    def _in_our_terms(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        layers = values.get("num_hidden_layers", 32)
        repeated = {name: [values[name]] * layers for name in _PER_LAYER if isinstance(values.get(name), int)}
        # The makers' code reads the first, and never `head_dim`.
        return values | repeated | {"head_dim": values.get("attention_head_dim"), "rope_scaling": None}

    @model_validator(mode="after")
    def _every_layer_has_experts(self) -> "ModelConfig":
        for name in _PER_LAYER:
            if len(getattr(self, name)) < self.num_hidden_layers:
                raise ValueError(f"its {name} should have an entry for each layer")
        return self

    @property
    def frequency_axes(self) -> list[int]:
        return [1, 2] * (self.head_dim // 4)

    @property
    def time_rows(self) -> int:
        """The rows before a picture that tell the model about the step."""
        return 1 + self.cfg_distilled + self.use_meanflow

    def experts(self, layer: int) -> int:
        """A wider shared expert counts as several of the usual width."""
        return self.num_experts[layer] + self.num_shared_expert[layer]

    def expert_parameters(self, layer: int) -> int:
        return 3 * self.hidden_size * self.moe_intermediate_size[layer]

    @property
    def attention_parameters(self) -> int:
        return self.num_hidden_layers * 2 * self.hidden_size * (self.query_width + self.key_width)

    @property
    def active_parameters(self) -> int:
        """Those that one row meets."""
        layers = range(self.num_hidden_layers)
        chosen = ((self.moe_topk[i] + self.num_shared_expert[i]) * self.expert_parameters(i) for i in layers)
        return self.attention_parameters + sum(chosen)

    @cached_property
    def sizes(self) -> list[Size]:
        """The only sizes that the model draws, in the order of their tokens."""
        base = self.image_base_size
        step = base // 16
        wide = [Size(base + step * n, max(base // 2, base - step * n)) for n in range(16, 0, -1)]
        sizes = [*wide, Size(base, base), *(Size(*reversed(size)) for size in reversed(wide))]
        sizes = [size.floored(TOKEN_PIXELS) for size in sizes]
        return sizes + [extra for extra in _EXTRA_SIZES if _tallness(extra) not in map(_tallness, sizes)]

    def nearest(self, shape: Size) -> Size:
        return min(self.sizes, key=lambda size: abs(_tallness(size) - _tallness(shape)))


class GenerationConfig(ConfigFile):
    """generation_config.json, which has the default of whatever a request leaves out."""

    diff_infer_steps: PositiveInt = 50
    diff_guidance_scale: float = 2.5
    flow_shift: PositiveFloat = 3.0
    bot_task: Literal["image", "think", "recaption", "think_recaption"] = "think"
    use_system_prompt: SystemPrompt | Literal["None"] | None = None
    do_sample: bool = True
    temperature: float = 0.6
    top_p: float = 0.95
    top_k: NonNegativeInt = 1024
    repetition_penalty: float = Field(1.0, ge=1, le=1)
    sequence_template: Literal["instruct"] = "instruct"  # The base model, which has "pretrain", is not run.
    drop_think: Literal[False] = False

    @property
    def task(self) -> BotTask:
        return "vanilla" if self.bot_task == "image" else self.bot_task


def _tallness(size: Size) -> float:
    return size.height / size.width
