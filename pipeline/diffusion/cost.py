"""What work costs, in seconds on an H100, and what it takes of a device's memory."""

from collections.abc import Sequence

from inkmill.pipeline.diffusion.request import Request
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.families.qwen_image_21.config import Config
from inkmill.pipeline.pictures.sizes import Size

_OPERATIONS_PER_SECOND = 640e12
_LEAST_ROWS = 32  # a batch is padded to more, but its images share the padding
# Short passes wait for their weights. They take as long as this many of the encoder's rows at full speed.
_PROMPT_ROWS, _TOKEN_ROWS = 1024, 416
_DECODING_OPERATIONS = 120  # for each pixel and pair of channels in a block: 52 ms at 1024x1024


def pass_cost(config: Config, tokens: int, prefix_tokens: int) -> float:
    """One pass of the transformer over `tokens` rows that also attend to a prefix."""
    model = config.transformer
    products = 2 * model.block_parameters * max(tokens, _LEAST_ROWS)
    attention = 4 * model.num_layers * model.width * tokens * (tokens + prefix_tokens)
    return (products + attention) / _OPERATIONS_PER_SECOND


def image_steps(config: Config, request: Request) -> int:
    return len(config.sample_sigmas or ()) or request.num_inference_steps


def step_cost(config: Config, request: Request, size: Size, references: Sequence[Size]) -> float:
    if request.output == "text":
        return _writing_cost(config, 1)
    return len(request.prompts) * pass_cost(config, size.tokens, sum(each.tokens for each in references))


def job_cost(
    config: Config, request: Request, size: Size, references: Sequence[Size], *, outputs: int
) -> float:
    """A reference counts as two passes of the transformer: one is for the encoder and the VAE."""
    writing = _writing_cost(config, request.max_tokens) if request.writes else 0
    if request.output == "text":
        return writing + sum(pass_cost(config, reference.tokens, 0) for reference in references)
    seen, prefix = 0, len(request.prompts) * _encoder_cost(config, _PROMPT_ROWS)
    for reference in references:
        prefix += 2 * pass_cost(config, reference.tokens, seen)
        seen += reference.tokens
    stepping = image_steps(config, request) * step_cost(config, request, size, references)
    return writing + prefix + outputs * (stepping + finish_cost(config, request, size))


def _encoder_cost(config: Config, rows: int) -> float:
    return 2 * config.language.layer_parameters * rows / _OPERATIONS_PER_SECOND


def finish_cost(config: Config, request: Request, size: Size) -> float:
    """Each level of the decoder has a quarter of the pixels of the one before."""
    if request.output == "text":
        return 0
    vae, width = config.vae, config.vae.decoder_base_dim or config.vae.base_dim
    pairs = sum((width * multiple) ** 2 / 4**level for level, multiple in enumerate(vae.dim_mult))
    return _DECODING_OPERATIONS * size.pixels * pairs * (vae.num_res_blocks + 1) / _OPERATIONS_PER_SECOND


def _writing_cost(config: Config, most_tokens: int) -> float:
    """Most texts end well short of their limit."""
    return most_tokens / 4 * _encoder_cost(config, _TOKEN_ROWS)


def least_memory_bytes(config: Config, options: EngineOptions) -> int:
    """The weights, and room for one default job."""
    value_bytes = {"fp32": 4, "fp8": 1}
    base = 4 if options.precision == "fp32" else 2
    transformer = config.transformer.block_parameters * value_bytes.get(options.precision or "", base)
    encoder = config.language.layer_parameters * value_bytes.get(options.encoder_precision or "", base)
    # At full size the embeddings, the vision tower, the VAE and the workspace come to half the blocks' size.
    rest = config.transformer.block_parameters * base // 2
    return transformer + rest + (0 if options.offload else encoder)
