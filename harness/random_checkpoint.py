"""Checkpoints of any size with seeded random weights, so sensitive that any mistake shows."""

import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import Tensor

from inkmill.pipeline.families.qwen_image_21.config import TransformerConfig, matrix_layouts

TURBO_SIGMAS = [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]
DYNAMIC_SHIFT = {
    "use_dynamic_shifting": True,
    "shift_terminal": 0.02,
    "max_shift": 0.9,
    "max_image_seq_len": 8192,
}
_GAINS = {".timestep_embedder": 2, ".quant_conv": 4, ".decoder.conv_out": 0.6}
_MARKS = "endoftext im_start im_end vision_start vision_end image_pad video_pad".split()  # noqa: SIM905
_CORPUS = (
    "system user assistant\n\nComprehend and analyze the provided prompt. a red kite over the blue sea <image"
)
_CHAT = (
    "{% for turn in messages %}<|im_start|>{{ turn['role'] }}\n"
    "{{ turn['content'] | map(attribute='text') | join }}<|im_end|>\n{% endfor %}"
)


@dataclass(frozen=True)
class Shape:
    """The published dimensions, unless a field overrides them."""

    transformer: dict[str, Any] = field(default_factory=dict)
    vae: dict[str, Any] = field(default_factory=dict)
    text: dict[str, Any] = field(default_factory=dict)
    vision: dict[str, Any] = field(default_factory=dict)
    least_resolution: int = 256
    turbo: bool = False


def random_tensor(name: str, shape: tuple[int, ...], device: torch.device | str) -> Tensor:
    """Make a tensor that depends only on its name and the kind of device, and is exact in bf16.

    Matrices keep their input's variance, so the gates are open. Norm weights are far from 1, and the queries'
    are raised, which sharpens attention so that the prefix affects the result.
    """
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, device=device)
    if name.endswith((".bias", "text_norm.weight")):
        values *= 0.1
    elif math.prod(shape[1:]) == 1:
        sharpness = 2 if shape[0] >= 128 else 3  # 32 layers amplify rounding far more than a test's few
        values = (1 + 0.2 * values) * (sharpness if "norm_q" in name else 1)
    elif "embed_tokens" not in name:
        gain = next((gain for part, gain in _GAINS.items() if part in f".{name}"), 1)
        # A still picture meets only one frame of a video autoencoder's kernel.
        frames = shape[2] if len(shape) == 5 and "patch_embed" not in name else 1
        values *= gain / math.sqrt(math.prod(shape[1:]) / frames)
    return values.bfloat16()


@dataclass(frozen=True)
class RandomWeights:
    """Generates on demand the same tensors that `write_weights` would store."""

    device: torch.device
    dtype: torch.dtype
    salt: str = ""  # Another gives other tensors.

    def take(self, name: str, *shape: int) -> Tensor:
        maker = "cuda" if torch.cuda.is_available() else "cpu"
        return random_tensor(f"{self.salt}.{name}" if self.salt else name, shape, maker).to(
            self.device, self.dtype
        )

    def take_rotated(self, name: str, rows: int, columns: int) -> None:
        return None

    def skip(self, name: str, *shape: int, required: bool = True) -> None:
        pass

    def finish(self) -> None:
        pass


class RandomLoras:
    """One LoRA on every layer of `layouts`, which by default are those of the published Qwen-Image-2.1."""

    NAME = "random"

    def __init__(self, layouts=None, rank=32, others=()):
        """`others` are among `lokr`, `thin-lokr`, `loha` and `wide-loha`, which are then names too."""
        self._others = others
        self._layouts = layouts or matrix_layouts(TransformerConfig())
        self._rank = rank

    def versions(self) -> dict[str, float]:
        return dict.fromkeys([self.NAME, *self._others], 0)

    def read(self, name: str) -> bytes:
        shapes = {}
        for layout in self._layouts.values():
            for layer, columns in layout.parts.items():
                own = self._shapes(name, columns, layout.inner)
                shapes |= {f"{layer}.{role}": shape for role, shape in own.items()}
        maker = "cuda" if torch.cuda.is_available() else "cpu"
        return save({key: (random_tensor(key, shape, maker) / 3).cpu() for key, shape in shapes.items()})

    def _shapes(self, name, columns, inner):
        if name.endswith("loha"):
            rank = 16 if name == "loha" else 32
            side = {"a": (columns, rank), "b": (rank, inner)}
            return {f"hada_w{number}_{half}": side[half] for number in (1, 2) for half in side}
        if name == "lokr":
            return {"lokr_w1": (8, 8), "lokr_w2": (columns // 8, inner // 8)}
        if name == "thin-lokr":
            return {"lokr_w1": (8, 8), "lokr_w2_a": (columns // 8, 8), "lokr_w2_b": (8, inner // 8)}
        return {"lora_A.weight": (self._rank, inner), "lora_B.weight": (columns, self._rank)}


def write_configuration(folder: Path, shape: Shape) -> Path:
    """Everything but the weights, in the base layout or Turbo's."""
    tokenizer = _write_processor(folder / "processor", shape)
    text = {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "rope_theta": 5_000_000,
        "rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"},
    } | shape.text
    vision = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "out_hidden_size": text["hidden_size"],
    }
    channels = shape.vae.get("z_dim", 64)
    files = {
        "model_index.json": {
            "_class_name": "QwenImage21Pipeline",
            "processor": ["transformers", "Qwen3VLProcessor"],
            "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
            "text_encoder": ["transformers", "Qwen3VLForConditionalGeneration"],
            "transformer": ["diffusers", "QwenImage21Transformer2DModel"],
            "vae": ["diffusers", "AutoencoderKLQwenImage21"],
        }
        | ({"sample_sigmas": TURBO_SIGMAS} if shape.turbo else {}),
        "text_encoder/config.json": {
            "model_type": "qwen3_vl",
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": vision | shape.vision,
        }
        | mark_ids(tokenizer),
        "transformer/config.json": {"in_channels": channels, "out_channels": channels}
        | {"context_in_dim": text["hidden_size"]}
        | shape.transformer,
        "vae/config.json": latent_statistics(channels) | shape.vae,
        "scheduler/scheduler_config.json": {"shift": 1.0} if shape.turbo else DYNAMIC_SHIFT,
    }
    return write_json_files(folder, files)


def mark_ids(tokenizer: Any) -> dict[str, int]:
    marks = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    return {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for key, mark in marks.items()}


def latent_statistics(channels: int) -> dict[str, list[float]]:
    return {
        "latents_mean": [math.sin(index) for index in range(channels)],
        "latents_std": [1.5 + math.cos(index) / 2 for index in range(channels)],
    }


def write_json_files(folder: Path, files: dict[str, Any]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def empty_components(folder: Path) -> dict[str, Any]:
    """The reference's own networks, without weights. They, and not our code, say which tensors exist."""
    import diffusers
    import transformers
    from accelerate import init_empty_weights

    index = json.loads((folder / "model_index.json").read_text())
    kinds = {name: getattr(diffusers, index[name][1]) for name in ("transformer", "vae")}
    encoder_kind = getattr(transformers, index["text_encoder"][1])
    with init_empty_weights():
        components = {name: kind.from_config(kind.load_config(folder / name)) for name, kind in kinds.items()}
        encoder = encoder_kind(transformers.AutoConfig.from_pretrained(folder / "text_encoder"))
    return components | {"text_encoder": encoder}


def stored_name(network: Any, name: str) -> str:
    """Qwen2.5-VL's files were written by transformers 4, which named its tensors otherwise."""
    if not type(network).__name__.startswith("Qwen2_5_VL"):
        return name
    return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


def write_weights(folder: Path, shape: Shape, device: str = "cpu") -> Path:
    shards = {"transformer": 2, "text_encoder": 1 if shape.turbo else 4, "vae": 1}

    def write(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
        dtype = torch.float32 if path.parent.name == "vae" and not shape.turbo else torch.bfloat16
        tensors = {name: random_tensor(name, size, device).to("cpu", dtype) for name, size in shapes.items()}
        save_file(tensors, path, metadata={"format": "pt"})

    with ThreadPoolExecutor() as pool:
        writes = []
        for component, network in empty_components(folder).items():
            tensors = network.state_dict().items()
            shapes = {stored_name(network, name): tuple(tensor.shape) for name, tensor in tensors}
            stem, count = (
                "model" if component == "text_encoder" else "diffusion_pytorch_model",
                shards[component],
            )
            files = [f"{stem}-{index + 1:05}-of-{count:05}" if count > 1 else stem for index in range(count)]
            homes = {name: f"{files[index % count]}.safetensors" for index, name in enumerate(shapes)}
            if count > 1:
                index = json.dumps({"metadata": {}, "weight_map": homes})
                (folder / component / f"{stem}.safetensors.index.json").write_text(index)
            for file in set(homes.values()):
                held = {name: size for name, size in shapes.items() if homes[name] == file}
                writes.append(pool.submit(write, folder / component / file, held))
        for pending in writes:
            pending.result()
    return folder


def train_tokenizer(*texts: str, vocabulary: int = 400) -> Any:
    """A small tokenizer of Qwen's kind, in which the words of `texts` tend to be one token each."""
    from transformers import Qwen2Tokenizer

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator([_CORPUS, "\n\n", *texts], trainer)
    model = json.loads(trained.to_str())["model"]
    tokenizer = Qwen2Tokenizer(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])
    tokenizer.add_tokens([f"<|{mark}|>" for mark in _MARKS], special_tokens=True)
    return tokenizer


def _write_processor(folder: Path, shape: Shape) -> Any:
    from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    tokenizer = train_tokenizer()
    size = {"shortest_edge": shape.least_resolution**2, "longest_edge": 4096**2}
    vision = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = Qwen2VLImageProcessor(size=size, **vision)
    videos = Qwen3VLVideoProcessor(**vision)
    Qwen3VLProcessor(images, tokenizer, videos, chat_template=_CHAT).save_pretrained(folder)
    if not shape.turbo:  # the base layout keeps each processor in a file of its own
        (folder / "processor_config.json").unlink()
        images.save_pretrained(folder)
        videos.save_pretrained(folder)
    return tokenizer
