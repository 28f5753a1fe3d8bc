"""Qwen-Image-2.1 as its configuration describes it: its sizes, its template and its costs. No torch here."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.cost import OPERATIONS_PER_SECOND, value_bytes
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.model import PictureModel
from inkmill.pipeline.diffusion.request.computed_steps import TWENTY_OF_FORTY
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.families.qwen_image_21 import prompts
from inkmill.pipeline.families.qwen_image_21.config import TransformerConfig, matrix_layouts
from inkmill.pipeline.networks.language.template import Template
from inkmill.pipeline.networks.language.tokenizer import TokenChunks, read_tokenizer
from inkmill.pipeline.networks.vae.config import RgbaVaeConfig
from inkmill.pipeline.networks.vision.config import ImageProcessor, Qwen3Config
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.weights.layouts import Layout

if TYPE_CHECKING:
    from inkmill.pipeline.diffusion.denoiser import Denoiser
    from inkmill.pipeline.diffusion.parts import Parts

MAX_POSITIONS = 8192

# From github.com/fractalyze/frontier-benchmark, for 40 unguided steps at 1024x1024 on the base checkpoint.
_PUBLISHED_STEPS = {20: TWENTY_OF_FORTY, 12: (0, 1, 2, 4, 6, 9, 13, 18, 23, 29, 34, 38)}

_LEAST_ROWS = 32  # A batch is padded to more, but its images share the padding.
# Short passes wait for their weights. They take as long as this many of the encoder's rows at full speed.
_PROMPT_ROWS = 1024
_TOKEN_ROWS = 416


class QwenImage21Architecture(Architecture):
    """Qwen-Image-2.1's dimensions, tokens and costs, read from a checkpoint."""

    description = "Qwen-Image-2.1: text to image, and edits from reference images, in RGBA."
    size_multiple = 32  # the side of one of the encoder's vision slots
    alpha = True
    has_prefix = True
    takes_mask_hint = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.writes = self.read_diffusers_layout("QwenImage21Pipeline").writes
        self.transformer = checkpoint.read("transformer/config.json", TransformerConfig)
        self.vae = checkpoint.read("vae/config.json", RgbaVaeConfig)
        self.encoder = checkpoint.read("text_encoder/config.json", Qwen3Config)
        self.image_processor = ImageProcessor.read(checkpoint)
        self.heads = self.transformer.num_attention_heads
        self.least_reference_pixels = self.image_processor.least_pixels
        self.token_cost = self._encoder_cost(_TOKEN_ROWS)
        vae = self.vae
        if len({self.transformer.in_channels, vae.z_dim, len(vae.latents_mean), len(vae.latents_std)}) > 1:
            raise SetupError(
                f"In the model {checkpoint.source}, the transformer's in_channels and the VAE's z_dim, "
                "latents_mean and latents_std disagree on the number of latent channels."
            )

    @cached_property
    def template(self) -> Template:
        return Template(read_tokenizer(self.checkpoint, "processor/"))

    def layouts(self) -> Mapping[str, Layout]:
        return matrix_layouts(self.transformer)

    def load(self, parts: "Parts") -> "Denoiser[Any]":
        from inkmill.pipeline.families.qwen_image_21.denoiser import QwenImage21Denoiser

        writes = self.writes and not parts.options.no_writing
        return QwenImage21Denoiser(
            parts, self.transformer, self.vae, self.encoder, self.image_processor, self.template, writes
        )

    def tokenize(self, prompt: str, references: Sequence[Size], param: str) -> TokenChunks:
        """The system's turn is left out, since only the encoder reads it."""
        captions = [f"{' ' if index else ''}<image{index + 1}>" for index in range(len(references))]
        chunks = self.template.chat([("user", prompt or " ")], captions)
        check_positions(chunks, references, param)
        return chunks

    def tokenize_chat(self, request: Request, references: Sequence[Size]) -> TokenChunks:
        chunks = self.template.chat(prompts.conversation(request), [""] * len(request.images))
        check_positions(chunks, references, "input.prompt")
        return chunks

    def surely_fits(self, request: Request, references: Sequence[Size]) -> bool:
        """A token is at least a byte, and the template adds fewer than 32 to each text and each picture."""
        texts = list(self.branch_prompts(request, request.prompt).values())
        if request.writes:
            texts += [text for _, text in prompts.conversation(request)]
        tokens = sum(len(text.encode()) + 32 for text in texts)
        return tokens + sum(max(size.grid) + 32 for size in references) < MAX_POSITIONS

    def full_prompt(self, request: Request, prompt: str) -> str:
        return prompts.with_transparency(prompt) if request.background == "transparent" else prompt

    def revised_prompt(self, request: Request, written: str) -> str:
        return prompts.after_thinking(written) or request.prompt

    def shaping_reference(self, request: Request) -> int:
        """The last, as in diffusers, but the first if there is a mask."""
        return 0 if request.is_masked else len(request.images) - 1

    def published_steps(self, request: Request, size: Size, count: int) -> Sequence[int] | None:
        is_base = (
            self.checkpoint.source.rstrip("/").lower().endswith("qwen-image-2.1") and not self.sample_sigmas
        )
        own_schedule = request.sigmas or request.shift or not request.terminal_shift
        same_schedule = request.num_inference_steps == 40 and not own_schedule
        is_plain = not (request.guided or request.images or request.loras)
        return (
            _PUBLISHED_STEPS.get(count)
            if is_base and same_schedule and is_plain and size == (1024, 1024)
            else None
        )

    def check_lone_transformer(self, source: str) -> None:
        raise SetupError(
            f"--transformer is {source}, but a file cannot say whether it is of the base model or of Turbo, "
            "whose schedule differs. Add --model Qwen/Qwen-Image-2.1 or --model Qwen/Qwen-Image-2.1-Turbo."
        )

    def pass_cost(self, size: Size, references: Sequence[Size]) -> float:
        model = self.transformer
        keys = size.tokens + sum(reference.tokens for reference in references)
        products = 2 * model.block_parameters * max(size.tokens, _LEAST_ROWS)
        attention = 4 * model.num_layers * model.width * size.tokens * keys
        return (products + attention) / OPERATIONS_PER_SECOND

    def condition_cost(self, references: Sequence[Size], branches: int) -> float:
        """A reference costs about one pass in the encoder and the VAE, and another in the transformer."""
        passes = sum(self.pass_cost(size, references[:index]) for index, size in enumerate(references))
        return (2 if branches else 1) * passes + branches * self._encoder_cost(_PROMPT_ROWS)

    def decode_cost(self, size: Size) -> float:
        return self.vae.decoding_operations(size) / OPERATIONS_PER_SECOND

    def least_memory_bytes(self, options: EngineOptions) -> int:
        blocks = self.transformer.block_parameters
        return blocks * value_bytes(options.precision, options) + self.common_bytes(options)

    def common_bytes(self, options: EngineOptions) -> int:
        blocks = self.transformer.block_parameters
        encoder = 0 if options.offload else self.encoder.text_config.layer_parameters
        # At full size the embeddings, the vision tower, the VAE and the workspace are half of the blocks.
        rest = blocks * value_bytes(None, options) // 2
        return encoder * value_bytes(options.encoder_precision, options) + rest

    def _encoder_cost(self, rows: int) -> float:
        return 2 * self.encoder.text_config.layer_parameters * rows / OPERATIONS_PER_SECOND


class QwenImage21(PictureModel):
    family = "qwen-image-2.1"
    architecture_type = QwenImage21Architecture

    def try_kernels(self, options: EngineOptions) -> str:
        from inkmill.pipeline.kernels.self_check import BlockShape
        from inkmill.pipeline.networks.dit.trial import try_layer

        published = TransformerConfig()
        return try_layer(options, BlockShape(published.width, published.hidden, gated=True))


def check_positions(chunks: Sequence[Sequence[int]], references: Sequence[Size], param: str) -> None:
    """The target stands at the position after the prefix, and the model knows none past its last."""
    text = sum(map(len, chunks))
    images = sum(max(reference.grid) for reference in references)
    if text + images >= MAX_POSITIONS:
        beside = f", and the references take {images:,} positions" if images else ""
        raise InputError(
            f"{param} comes to {text:,} tokens with its template{beside}, but together they must stay "
            f"under the model's {MAX_POSITIONS:,} positions. Shorten it.",
            param=param,
            code="prompt_too_long",
        )
