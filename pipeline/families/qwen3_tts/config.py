"""What a Qwen3-TTS checkpoint says of itself. The defaults are those of the makers' code. No torch here."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.networks.audio.config import MimiConfig, SpeakerConfig, VocoderConfig
from inkmill.pipeline.networks.language.config import DecoderConfig

Kind = Literal["CustomVoice", "VoiceDesign", "Base"]
_KINDS: dict[str, Kind] = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}


class StackConfig(DecoderConfig):
    """What the talker and its code predictor have in common."""

    query_key_norm = True

    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 16


class PredictorConfig(StackConfig):
    num_hidden_layers: PositiveInt = 5
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    vocab_size: PositiveInt = 2048


class TalkerConfig(StackConfig):
    code_predictor_config: PredictorConfig
    intermediate_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 20
    num_key_value_heads: PositiveInt = 2
    max_position_embeddings: PositiveInt = 32_768
    vocab_size: int = Field(3072, gt=1024)
    num_code_groups: int = Field(32, ge=2)
    text_vocab_size: PositiveInt
    text_hidden_size: PositiveInt = 2048
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int] = Field(default_factory=dict)
    spk_id: dict[str, int] = Field(default_factory=dict)
    spk_is_dialect: dict[str, str | Literal[False]] = Field(default_factory=dict)


class ModelConfig(BaseModel):
    model_type: Literal["qwen3_tts"]
    tts_model_type: Literal["custom_voice", "voice_design", "base"]
    tts_model_size: str = ""
    talker_config: TalkerConfig
    speaker_encoder_config: SpeakerConfig = SpeakerConfig()
    im_start_token_id: int = 151_644
    im_end_token_id: int = 151_645
    tts_pad_token_id: int = 151_671
    tts_bos_token_id: int = 151_672
    tts_eos_token_id: int = 151_673

    @property
    def kind(self) -> Kind:
        return _KINDS[self.tts_model_type]

    @property
    def takes_instructions(self) -> bool:
        """The smaller model with preset voices was not trained on them, and nor was cloning."""
        return self.kind == "VoiceDesign" or (self.kind == "CustomVoice" and self.tts_model_size != "0b6")


class CodecConfig(BaseModel):
    model_type: Literal["qwen3_tts_tokenizer_12hz"]
    decoder_config: VocoderConfig
    encoder_config: MimiConfig = MimiConfig()
    input_sample_rate: Literal[24_000] = 24_000
    output_sample_rate: PositiveInt = 24_000
    encode_downsample_rate: PositiveInt = 1920


class SamplingConfig(BaseModel):
    do_sample: bool = True
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = Field(1.0, ge=1)
    repetition_penalty: PositiveFloat = 1.05
    subtalker_dosample: bool = True
    subtalker_temperature: float = 0.9
    subtalker_top_k: int = 50
    subtalker_top_p: float = Field(1.0, ge=1)
    max_new_tokens: PositiveInt = 2048


@dataclass(frozen=True)
class Config:
    model: ModelConfig
    codec: CodecConfig
    sampling: SamplingConfig

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Config":
        return cls(
            checkpoint.read("config.json", ModelConfig),
            checkpoint.read("speech_tokenizer/config.json", CodecConfig),
            checkpoint.read("generation_config.json", SamplingConfig),
        )

    @property
    def talker(self) -> TalkerConfig:
        return self.model.talker_config

    @property
    def vocoder(self) -> VocoderConfig:
        return self.codec.decoder_config
