"""Qwen-Image as its configuration describes it: its sizes, its template and its costs. No torch here."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.config import Defaults
from inkmill.pipeline.diffusion.cost import OPERATIONS_PER_SECOND, value_bytes
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.model import PictureModel
from inkmill.pipeline.diffusion.schedule import SchedulerConfig
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.families.qwen_image.config import TransformerConfig, matrix_layouts
from inkmill.pipeline.networks.language.template import Template
from inkmill.pipeline.networks.language.tokenizer import TokenChunks, read_tokenizer
from inkmill.pipeline.networks.vae.config import WanVaeConfig
from inkmill.pipeline.networks.vision.config import ImageProcessor, Qwen25Config
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.weights.layouts import Layout

if TYPE_CHECKING:
    from inkmill.pipeline.diffusion.denoiser import Denoiser
    from inkmill.pipeline.diffusion.parts import Parts

_VIEW_TOKENS = 200  # A reference is about this many of the encoder's tokens, with its caption.
_USUAL_PROMPT_TOKENS = 32
_PROMPT_ROWS = 1024  # A short pass waits for its weights, as long as this many rows take at full speed.

_TRAINED_RESOLUTION = 1328
_TRAINED_SIZES = {(1, 1): (1328, 1328), (4, 3): (1472, 1104), (3, 2): (1584, 1056), (16, 9): (1664, 928)}
_TRAINED_SIZES |= {ratio[::-1]: size[::-1] for ratio, size in _TRAINED_SIZES.items()}


class QwenImageInput(Request):
    """Text to image."""

    def trained_size(self, ratio: Fraction) -> Size | None:
        size = _TRAINED_SIZES.get(ratio.as_integer_ratio())
        if size and self.resolution == _TRAINED_RESOLUTION:
            return Size(*size)
        return None


class QwenImageArchitecture(Architecture):
    """Until `read_configuration`, it has the published checkpoints' dimensions."""

    pipeline = "QwenImagePipeline"
    description = "Qwen-Image draws from text, and is good at lettering."
    references = range(1)
    defaults = Defaults(num_inference_steps=50, true_cfg_scale=4)
    scheduler = SchedulerConfig(
        use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
    )
    system_prompt = (
        "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial "
        "relationships of the objects and background:"
    )
    dropped_tokens = 34  # The transformer never sees the template's opening, which has this many.
    most_tokens = 1024  # of the text that remains
    tokenizer_folder = "tokenizer/"

    transformer = TransformerConfig()
    vae = WanVaeConfig(latents_mean=(), latents_std=())
    encoder = Qwen25Config.model_validate(
        {
            "model_type": "qwen2_5_vl",
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_hidden_layers": 28,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
        }
    )
    image_processor = ImageProcessor()
    heads = transformer.num_attention_heads

    def read_configuration(self) -> None:
        """Take the dimensions from the checkpoint's own files. Raises SetupError."""
        checkpoint = self.checkpoint
        self.read_diffusers_layout(self.pipeline)
        self.transformer = checkpoint.read("transformer/config.json", TransformerConfig)
        self.vae = checkpoint.read("vae/config.json", WanVaeConfig)
        self.encoder = checkpoint.read("text_encoder/config.json", Qwen25Config)
        self.heads = self.transformer.num_attention_heads
        vae = self.vae
        if (
            len({self.transformer.in_channels / 4, vae.z_dim, len(vae.latents_mean), len(vae.latents_std)})
            > 1
        ):
            raise SetupError(
                f"In the model {checkpoint.source}, the transformer's in_channels should be 4 times the "
                "VAE's z_dim, and latents_mean and latents_std should have z_dim values each."
            )

    @cached_property
    def template(self) -> Template:
        return Template(read_tokenizer(self.checkpoint, self.tokenizer_folder))

    def layouts(self) -> Mapping[str, Layout]:
        return matrix_layouts(self.transformer)

    def load(self, parts: "Parts") -> "Denoiser[Any]":
        from inkmill.pipeline.families.qwen_image.denoiser import QwenImageDenoiser

        return QwenImageDenoiser(
            parts, self.transformer, self.vae, self.encoder, self.image_processor, self.dropped_tokens
        )

    def tokenize(self, prompt: str, references: Sequence[Size], param: str) -> TokenChunks:
        captions = [f"Picture {index + 1}: " for index in range(len(references))]
        chunks = self.template.chat([("system", self.system_prompt), ("user", prompt)], captions)
        tokens = sum(map(len, chunks)) - self.dropped_tokens
        if tokens > self.most_tokens:
            raise InputError(
                f"{param} comes to {tokens:,} tokens with its template, but this model reads at most "
                f"{self.most_tokens:,}. Shorten it.",
                param=param,
                code="prompt_too_long",
            )
        return chunks

    def surely_fits(self, request: Request, references: Sequence[Size]) -> bool:
        """A token is at least a byte, and the template adds fewer than 16 to the text and to each picture."""
        texts = request.prompts.values()
        return all(len(text.encode()) + 16 * (1 + len(references)) <= self.most_tokens for text in texts)

    def pass_cost(self, size: Size, references: Sequence[Size]) -> float:
        model = self.transformer
        rows = size.tokens + _USUAL_PROMPT_TOKENS + sum(each.tokens + _VIEW_TOKENS for each in references)
        products = 2 * model.stream_parameters * rows
        attention = 4 * model.num_layers * model.width * rows**2
        return (products + attention) / OPERATIONS_PER_SECOND

    def condition_cost(self, references: Sequence[Size], branches: int) -> float:
        """Encoding a reference costs about what decoding it would."""
        reading = 2 * self.encoder.text_config.layer_parameters * _PROMPT_ROWS / OPERATIONS_PER_SECOND
        return branches * reading + sum(map(self.decode_cost, references))

    def decode_cost(self, size: Size) -> float:
        return self.vae.decoding_operations(size) / OPERATIONS_PER_SECOND

    def least_memory_bytes(self, options: EngineOptions) -> int:
        """The modulation's weights stay on the host."""
        blocks = 2 * self.transformer.stream_parameters
        return blocks * value_bytes(options.precision, options) + self.common_bytes(options)

    def common_bytes(self, options: EngineOptions) -> int:
        blocks = 2 * self.transformer.stream_parameters
        encoder = 0 if options.offload else self.encoder.text_config.layer_parameters
        # At full size the embeddings, the vision tower, the VAE and the workspace are a fifth of the blocks.
        rest = blocks * value_bytes(None, options) // 5
        return encoder * value_bytes(options.encoder_precision, options) + rest


class QwenImage(PictureModel):
    family = "qwen-image"
    request_type: type[Request] = QwenImageInput

    def open_architecture(self, source: str, revision: str | None) -> QwenImageArchitecture:
        architecture = QwenImageArchitecture(Checkpoint.locate(source, revision))
        architecture.read_configuration()
        return architecture

    def try_kernels(self, options: EngineOptions) -> str:
        from inkmill.pipeline.kernels.self_check import BlockShape
        from inkmill.pipeline.networks.dit.trial import try_layer

        published = TransformerConfig()
        return try_layer(
            options, BlockShape(published.width, published.hidden, gated=False, streams=2, biased=True)
        )
