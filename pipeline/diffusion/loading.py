"""Puts a checkpoint on a device, in the modes that the operator chose."""

import os
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoImageProcessor, AutoTokenizer, Qwen3VLConfig

from inkmill.pipeline.cache import Cache
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.device import gib
from inkmill.pipeline.diffusion.engine import QwenImageEngine
from inkmill.pipeline.diffusion.lora import Adapters
from inkmill.pipeline.diffusion.memory import Footprint
from inkmill.pipeline.diffusion.preparation import Preparer
from inkmill.pipeline.diffusion.preview import Previewer
from inkmill.pipeline.diffusion.sharding import Group, ShardedTransformer
from inkmill.pipeline.diffusion.stepper import Stepper
from inkmill.pipeline.engine import EngineOptions, Provenance
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.families.qwen_image_21.config import Config
from inkmill.pipeline.families.qwen_image_21.layouts import BLOCKS, matrix_layouts
from inkmill.pipeline.families.qwen_image_21.prefix import Prefixes
from inkmill.pipeline.families.qwen_image_21.transformer import Transformer
from inkmill.pipeline.family import LoraStore
from inkmill.pipeline.kernels.formats import Fp8Choice
from inkmill.pipeline.kernels.select import Modes, choose_modes
from inkmill.pipeline.networks.qwen_vl.encoder import Encoder
from inkmill.pipeline.networks.qwen_vl.template import Template
from inkmill.pipeline.networks.qwen_vl.writer import Writer
from inkmill.pipeline.networks.vae.autoencoder import Vae
from inkmill.pipeline.weights.stored import StoredWeights, Weights

TOKEN_BUDGET = 4096  # one 1024x1024 image fills an H100; more rows only make everyone wait
_CPU_TOKEN_BUDGET = 2048  # a core gains nothing from more, and a new worker would find no jobs left
WEIGHT_FILES = ("*/*.safetensors", "*/*.safetensors.index.json", "processor/*.json", "processor/*.txt")
_CPU_CACHE_BYTES = 2**28

# Opens a component's weights, given its folder's name, the device and the precision.
Opener = Callable[[str, torch.device, torch.dtype], Weights]


def load_engine(
    checkpoint: Checkpoint,
    config: Config,
    options: EngineOptions,
    loras: LoraStore | None,
    group: Group | None = None,
) -> QwenImageEngine:
    """With a `group`, this is one of several ranks, and `options.device` is its own."""
    modes = choose_modes(config, options)
    checkpoint.fetch(*WEIGHT_FILES)

    def stored(name: str, device: torch.device, dtype: torch.dtype) -> Weights:
        return StoredWeights(checkpoint.folder / name, device, dtype)

    try:
        return assemble(checkpoint, config, options, modes, stored, loras, group)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"The {modes.device_name} ran out of memory while {checkpoint.source} was loading. Stop whatever "
            "else is using it, or try --offload or --precision fp8."
        ) from error


@torch.inference_mode()
def assemble(
    checkpoint: Checkpoint,
    config: Config,
    options: EngineOptions,
    modes: Modes,
    open_weights: Opener,
    loras: LoraStore | None = None,
    group: Group | None = None,
) -> QwenImageEngine:
    device, dtype, kernels = modes.device, modes.dtype, modes.kernels
    preparer = _preparer(checkpoint, config, dtype, loras)
    fp8 = Fp8Choice(options.keep_bf16)
    transformer = (partial(ShardedTransformer, group) if group else Transformer)(
        config.transformer,
        open_weights("transformer", device, dtype),
        kernels,
        fp8 if modes.precision == "fp8" else None,
    )
    encoder = Encoder(
        Qwen3VLConfig.from_pretrained(checkpoint.folder / "text_encoder"),
        open_weights("text_encoder", torch.device("cpu") if options.offload else device, dtype),
        device,
        modes.encoder_kernels,
        fp8 if modes.encoder_precision == "fp8" else None,
        options.offload,
        writes=config.writes and not options.no_writing,
    )
    fp8.finish()
    vae = Vae(config.vae, open_weights("vae", device, dtype), kernels)
    previewer = Previewer(vae, device)
    kinds = {
        (matrix.data.shape, matrix.fp8): matrix
        for name, matrix in transformer.matrices.items()
        if name.startswith(BLOCKS)
    }
    kernels.check_products(list(kinds.values()), TOKEN_BUDGET)
    stepper = Stepper(transformer)
    if device.type == "cuda":
        encoder.record_graphs()
        if not group:
            stepper.record_graphs()
            transformer.record_graphs()

    budget = (TOKEN_BUDGET if device.type == "cuda" else _CPU_TOKEN_BUDGET) * options.gpus
    footprint = Footprint(config, dtype.itemsize, options.prefix_fp8, budget, options.gpus)
    free_bytes = _free_bytes(device, options.memory_gib)
    if group:  # every rank must make the same choices of what to keep
        free_bytes = group.least(free_bytes)
    if device.type == "cuda" and free_bytes <= footprint.workspace_bytes:
        raise SetupError(
            f"The weights leave {gib(free_bytes)} of the {modes.device_name}, and a job needs more than "
            f"{gib(footprint.workspace_bytes)}. Try --offload or --precision fp8."
        )
    budget_bytes = int(options.cache_gib * 2**30)
    cache = Cache(budget_bytes if device.type == "cuda" else min(budget_bytes, _CPU_CACHE_BYTES))
    return QwenImageEngine(
        preparer=preparer,
        prefixes=Prefixes(encoder, vae, transformer, cache, preparer.template.system, options.prefix_fp8),
        writer=Writer(encoder, preparer.template) if config.writes and not options.no_writing else None,
        transformer=transformer,
        stepper=stepper,
        vae=vae,
        previewer=previewer,
        cache=cache,
        footprint=footprint,
        provenance=Provenance(
            checkpoint.commit,
            modes.device_name,
            modes.precision,
            modes.encoder_precision,
            options.keep_bf16,
            options.prefix_fp8,
            options.gpus,
        ),
        model_name=options.model_name,
        memory_bytes=max(free_bytes - footprint.workspace_bytes, free_bytes // 8),
    )


def _preparer(
    checkpoint: Checkpoint, config: Config, dtype: torch.dtype, loras: LoraStore | None
) -> Preparer:
    folder = checkpoint.folder / "processor"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        image_processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SetupError(f"The processor in {folder} cannot be loaded: {error}") from error
    return Preparer(
        config,
        Template(tokenizer.backend_tokenizer.to_str()),
        image_processor,
        Adapters(matrix_layouts(config.transformer), dtype, loras),
        dtype,
    )


def _free_bytes(device: torch.device, cap_gib: float | None) -> int:
    """What is left for jobs, now that the weights are in place."""
    if device.type == "cpu":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return int(cap_gib * 2**30) if cap_gib else total // 2
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    if cap_gib:
        free = min(free, int(cap_gib * 2**30) - torch.cuda.memory_reserved(device))
    return int(0.97 * free)  # the rest covers fragments, and the libraries' own allocations
