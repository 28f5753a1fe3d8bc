"""Puts a Qwen3-TTS checkpoint on a device."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.device.cache import Cache
from inkmill.pipeline.device.operations import free_bytes
from inkmill.pipeline.device.timeline import Moment
from inkmill.pipeline.engine import EngineOptions, Provenance
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.families.qwen3_tts.cloning import Cloner
from inkmill.pipeline.families.qwen3_tts.config import Config, StackConfig
from inkmill.pipeline.families.qwen3_tts.engine import SpeechEngine
from inkmill.pipeline.families.qwen3_tts.frames import FrameMaker
from inkmill.pipeline.families.qwen3_tts.talker import Talker
from inkmill.pipeline.families.qwen3_tts.text import Template
from inkmill.pipeline.kernels.decode.select import decode_kernels
from inkmill.pipeline.kernels.graphs import Graph
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.kernels.select import find_device
from inkmill.pipeline.networks.audio.mimi import MimiEncoder
from inkmill.pipeline.networks.audio.speaker import SpeakerEncoder
from inkmill.pipeline.networks.audio.vocoder import Vocoder
from inkmill.pipeline.networks.language.cached import CachedDecoder
from inkmill.pipeline.weights.files import index_files, weight_files
from inkmill.pipeline.weights.stored import BlankWeights, StoredWeights, Weights

# Opens the tensors with some prefix, in a folder of the checkpoint, at a precision.
Opener = Callable[[str, str, torch.dtype], Weights]
Network = TypeVar("Network")

_FILES = ("*.safetensors", "*.safetensors.index.json")
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_TRIAL_STACK = StackConfig(
    hidden_size=2048, intermediate_size=6144, num_hidden_layers=8, num_key_value_heads=8
)
_CODEC = "speech_tokenizer"
_WORKSPACE_BYTES = 2**30  # for reading prompts, and for studying a recording
_STREAM_BYTES = 6 * 2**20  # of the graphs' memory, for each stream of the largest batch


def load_engine(checkpoint: Checkpoint, template: Template, options: EngineOptions) -> SpeechEngine:
    config = Config.read(checkpoint)
    device = find_device(options.device)
    checkpoint.fetch(*_FILES)

    def stored(folder: str, prefix: str, dtype: torch.dtype) -> Weights:
        source = checkpoint.folder / folder
        tensors = index_files(folder, weight_files(source))
        own = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        return StoredWeights(source, device, dtype, tensors=own, memory_gib=options.memory_gib)

    try:
        return assemble(checkpoint, config, template, options, stored)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"The GPU ran out of memory while {checkpoint.source} was loading. Stop what else uses it."
        ) from error


@torch.inference_mode()
def assemble(
    checkpoint: Checkpoint, config: Config, template: Template, options: EngineOptions, open_weights: Opener
) -> SpeechEngine:
    device = find_device(options.device)
    precision = _precision(options, device)
    dtype = _DTYPES[precision]
    heads = [stack.head_dim for stack in (config.talker, config.talker.code_predictor_config, config.vocoder)]
    kernels = decode_kernels(heads, options.kernels, device, dtype)

    def build(network: Callable[[Weights], Network], folder: str, prefix: str, dtype: torch.dtype) -> Network:
        weights = open_weights(folder, prefix, dtype)
        built = network(weights)
        weights.finish()
        return built

    talker = build(lambda weights: Talker(config.talker, weights, kernels), "", "talker.", dtype)
    vocoder = build(lambda weights: Vocoder(config.vocoder, weights, kernels), _CODEC, "decoder.", dtype)
    frames = FrameMaker(config, talker, vocoder, kernels)
    cloner = None
    if config.model.kind == "Base":
        speaker = config.model.speaker_encoder_config
        codes = config.vocoder.num_quantizers
        mimi = partial(MimiEncoder, config.codec.encoder_config, prefix="encoder.", codes=codes)
        cloner = Cloner(
            build(lambda weights: SpeakerEncoder(speaker, weights), "", "speaker_encoder.", torch.float32),
            build(mimi, _CODEC, "encoder.", torch.float32),
            frames,
        )

    room = free_bytes(device, options.memory_gib)
    batch = max(1, min(kernels.largest_batch, room // 8 // _STREAM_BYTES))
    room = max(room - _WORKSPACE_BYTES - batch * _STREAM_BYTES, room // 2)
    cache_bytes = min(int(options.cache_gib * 2**30), room // 8) if cloner else 0
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return SpeechEngine(
        config,
        template,
        frames,
        cloner,
        Cache(cache_bytes),
        Provenance(checkpoint.commit, name, precision, precision),
        token_budget=batch,
        streams=batch,
        memory_bytes=room - cache_bytes,
        graphs=kernels.batches,
        model_name=options.model_name,
    )


@torch.inference_mode()
def try_layer(options: EngineOptions) -> str:
    """Prove the kernels, and time a layer of the talker with no checkpoint."""
    device = find_device(options.device)
    dtype = _DTYPES[_precision(options, device)]
    kernels = decode_kernels([_TRIAL_STACK.head_dim], options.kernels, device, dtype)
    stack = CachedDecoder(_TRIAL_STACK, BlankWeights(device, dtype), "", kernels, window=2048, ring=2048)
    x = torch.ones(1, 1, _TRIAL_STACK.hidden_size, device=device, dtype=dtype)
    places = Places.of([stack.new_cache(1)], [0])
    run: Callable[[], object] = partial(stack, x, places)
    run()
    if kernels.batches:  # As a worker does, so that the host's launches are not what is timed.
        run = Graph(run)
        run()
    began = Moment(device)
    run()
    ended = Moment(device)
    ended.wait()
    milliseconds = 1000 * ended.seconds_since(began) / _TRIAL_STACK.num_hidden_layers
    return f"The {kernels.name} kernels are sound. A layer of the talker takes {milliseconds:.3f} ms."


def _precision(options: EngineOptions, device: torch.device) -> str:
    """Set torch up for the device, and choose the precision."""
    if device.type != "cuda":
        return options.precision or "fp32"
    torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = False
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return options.precision or "bf16"
    if options.precision == "bf16":
        raise SetupError("--precision bf16 needs a GPU of compute capability 8.0 or more. Use fp32.")
    return "fp32"
