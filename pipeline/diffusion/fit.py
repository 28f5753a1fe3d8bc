"""Whether a picture model can run as the operator asks, known before any weights are fetched."""

from dataclasses import replace

from inkmill.pipeline.checkpoint import SANDBOX
from inkmill.pipeline.device.gpus import chosen_gpu, gib
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError


def check_fit(architecture: Architecture, options: EngineOptions) -> None:
    source = architecture.checkpoint.source
    if architecture.heads % options.gpus:
        degrees = (str(count) for count in range(1, architecture.heads + 1) if not architecture.heads % count)
        raise SetupError(
            f"--gpus is {options.gpus}, but must divide the model's {architecture.heads} heads: "
            f"{', '.join(degrees)}."
        )
    if options.prefix_fp8 != "none" and not architecture.has_prefix:
        raise SetupError(f"--prefix-fp8 compresses a prefix cache, and {source} has none.")
    if options.transformer and not options.model_named:
        architecture.check_lone_transformer(options.transformer)
    gpu = chosen_gpu(options.device)
    needed = architecture.least_memory_bytes(options)
    if gpu and gpu.memory_bytes < needed:
        eight_bits = EngineOptions(precision="int8", encoder_precision="int8")
        ways = (EngineOptions(offload=True), eight_bits, replace(eight_bits, offload=True))
        offloaded, lossy, both = (gib(architecture.least_memory_bytes(way)) for way in ways)
        raise SetupError(
            f"{source} needs about {gib(needed)} of GPU memory, and the {gpu.name} has "
            f"{gib(gpu.memory_bytes)}. Use a larger GPU, --offload ({offloaded}, exact but slower), "
            f"--precision int8 --encoder-precision int8 ({lossy}, lossy), both ({both}), "
            f"or --model {SANDBOX}."
        )
