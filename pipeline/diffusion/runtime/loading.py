"""Puts a checkpoint on a device, as the operator chose."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch.nn import functional

from inkmill.pipeline.device import operations
from inkmill.pipeline.device.cache import Cache
from inkmill.pipeline.device.gpus import gib
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.parts import TOKEN_BUDGET, Opener, Parts
from inkmill.pipeline.diffusion.runtime.engine import DiffusionEngine
from inkmill.pipeline.diffusion.runtime.memory import Footprint
from inkmill.pipeline.diffusion.runtime.preparation import Preparer
from inkmill.pipeline.diffusion.runtime.preview import Previewer
from inkmill.pipeline.engine import EngineOptions, Provenance
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import LoraStore
from inkmill.pipeline.kernels.formats import KeptLayers
from inkmill.pipeline.kernels.select import DeviceSetup, choose_setup
from inkmill.pipeline.lora.adapters import Adapters
from inkmill.pipeline.networks.dit.sharding import ProcessGroup
from inkmill.pipeline.weights.digests import file_digests

_CPU_TOKEN_BUDGET = 2048  # A core gains nothing from more, and a new worker would find no jobs left.
_CPU_CACHE_BYTES = 2**28
_SMALLER = "Try --offload or --precision int8."


def load_engine(
    architecture: Architecture,
    request_type: type[Request],
    options: EngineOptions,
    loras: LoraStore | None,
    group: ProcessGroup | None = None,
    open_weights: Opener | None = None,
) -> DiffusionEngine:
    """With a `group`, this is one of several ranks, and `options.device` is its own."""
    setup = choose_setup(options)
    checkpoint = architecture.checkpoint
    cache_bytes = int(options.cache_gib * 2**30)
    if setup.device.type == "cpu":
        cache_bytes = min(cache_bytes, _CPU_CACHE_BYTES)
    opener = open_weights or partial(architecture.open_weights, options)
    parts = Parts(options, setup, opener, Cache(cache_bytes), KeptLayers(options.keep_bf16), group)
    try:
        return _assemble(architecture, request_type, parts, loras)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"The {setup.device_name} ran out of memory while {checkpoint.source} was loading. Stop whatever "
            f"else is using it. {_SMALLER}"
        ) from error


@torch.inference_mode()
def _assemble(
    architecture: Architecture, request_type: type[Request], parts: Parts, loras: LoraStore | None
) -> DiffusionEngine:
    options = parts.options
    setup = parts.setup
    on_gpu = setup.device.type == "cuda"
    with ThreadPoolExecutor(1) as background:
        libraries = background.submit(_load_libraries, setup)
        denoiser = architecture.load(parts)
        libraries.result()
    parts.kept.finish()
    previewer = Previewer(denoiser.vae, setup.device)

    footprint = Footprint(denoiser, (TOKEN_BUDGET if on_gpu else _CPU_TOKEN_BUDGET) * options.gpus)
    free_bytes = operations.free_bytes(setup.device, options.memory_gib)
    if parts.group:  # Every rank must make the same choices of what to keep.
        free_bytes = parts.group.least(free_bytes)
    if on_gpu and free_bytes <= footprint.workspace_bytes:
        raise SetupError(
            f"The weights leave {gib(free_bytes)} of the {setup.device_name}, and a job needs more than "
            f"{gib(footprint.workspace_bytes)}. {_SMALLER}"
        )
    provenance = Provenance(
        revision=architecture.checkpoint.commit,
        device=setup.device_name,
        precision=setup.precision,
        encoder_precision=setup.encoder_precision,
        keep_bf16=options.keep_bf16,
        prefix_fp8=options.prefix_fp8,
        gpus=options.gpus,
        files=file_digests(options),
    )
    adapters = Adapters(architecture.layouts(), setup.dtype, loras)
    preparer = Preparer(architecture, request_type, denoiser, adapters)
    memory_bytes = max(free_bytes - footprint.workspace_bytes, free_bytes // 8)
    return DiffusionEngine(preparer, previewer, footprint, provenance, options.model_name, memory_bytes)


def _load_libraries(setup: DeviceSetup) -> None:
    """cuDNN, cuBLAS and Triton are each slow at their first call, so make it while the weights are read."""
    if setup.device.type == "cuda":
        x = torch.zeros(64, 64, 3, 3, dtype=setup.dtype, device=setup.device)
        x = x.contiguous(memory_format=torch.channels_last)
        functional.conv2d(x, x, padding=1)
        functional.linear(x.flatten(1), x.flatten(1))
        pixels = x[0].permute(1, 2, 0)
        setup.encoder_kernels(128, 1e-6, 1).pixel_sum(pixels, pixels[0, 0].float(), pixels)
