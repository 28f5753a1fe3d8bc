"""From what an operator types after `--family` and `--model` to the model that serves it."""

from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from inkmill.pipeline.checkpoint import Checkpoint, ConfigFile
from inkmill.pipeline.diffusion.config import ModelIndex
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Limits, LoraStore, Model

Family = Callable[[str, str | None, Limits, LoraStore | None], Model]  # like `open_model`

ENTRY_POINTS = "inkmill.families"
DEFAULT_FAMILY = "qwen-image-2.1"
DEFAULT_MODEL = "Qwen/Qwen-Image-2.1"


class _BuiltIn(NamedTuple):
    place: str  # under inkmill.pipeline
    usual_model: str | None = None
    kind: str | None = (
        None  # its checkpoints' `_class_name` in model_index.json, or `model_type` in config.json
    )


_BUILT_IN = {
    DEFAULT_FAMILY: _BuiltIn(
        "families.qwen_image_21.model:QwenImage21", DEFAULT_MODEL, "QwenImage21Pipeline"
    ),
    "qwen-image": _BuiltIn(
        "families.qwen_image.model:QwenImage", "Qwen/Qwen-Image-2512", "QwenImagePipeline"
    ),
    "qwen-image-edit": _BuiltIn(
        "families.qwen_image.edit:QwenImageEdit", "Qwen/Qwen-Image-Edit-2511", "QwenImageEditPlusPipeline"
    ),
    "hunyuan-image-3.0": _BuiltIn(
        "families.hunyuan_image.model:HunyuanImage",
        "tencent/HunyuanImage-3.0-Instruct",
        "hunyuan_image_3_moe",
    ),
    "qwen3-tts": _BuiltIn(
        "families.qwen3_tts.model:Qwen3Tts", "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice", "qwen3_tts"
    ),
    "openai-image": _BuiltIn("forwarded.openai_image:OpenAIImage"),
}


class _Root(ConfigFile):
    """config.json, which a checkpoint in transformers' layout has."""

    model_type: str | None = None


def open_model(source: str, revision: str | None, limits: Limits, loras: LoraStore | None = None) -> Model:
    """Open a hub id, a folder or `sandbox`, in the native family that its configuration names.

    Raises SetupError.
    """
    checkpoint = Checkpoint.locate(source, revision)
    families = {entry.kind: name for name, entry in _BUILT_IN.items() if entry.kind}
    kind = checkpoint.read("config.json", _Root).model_type if checkpoint.has("config.json") else None
    file, key = "config.json", "model_type"
    if kind is None or (kind not in families and checkpoint.has("model_index.json")):
        kind = checkpoint.read("model_index.json", ModelIndex).pipeline
        file, key = "model_index.json", "_class_name"
    if kind not in families:
        raise SetupError(
            f"In {file} of the model {source}, {key} is {kind}, but the native families "
            f"run {', '.join(families)}. For another model, give --family and --upstream."
        )
    return find_family(families[kind])(source, revision, limits, loras)


def find_family(name: str) -> Family:
    """A built-in family, or one that another package offers. Only that one is imported. Raises SetupError."""
    entry = _find(name)
    try:
        family: Family = entry.load()
    except Exception as error:  # importing another package can raise anything
        raise SetupError(f"The family {entry.name} ({entry.value}) cannot be imported: {error}") from error
    return family


def usual_model(family: str) -> str:
    """The model that a family serves when none is named. Raises SetupError if it has none."""
    name = _find(family).name
    if name not in _BUILT_IN or not (source := _BUILT_IN[name].usual_model):
        raise SetupError(
            f"The family {name} has no default model. Name one with --model, or as {name}:MODEL."
        )
    return source


def has_family(name: str) -> bool:
    return name.lower() in _BUILT_IN or name.lower() in _offered()


def _offered() -> dict[str, EntryPoint]:
    return {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINTS)}


def _find(name: str) -> EntryPoint:
    if (plain := name.lower()) in _BUILT_IN:
        return EntryPoint(plain, f"inkmill.pipeline.{_BUILT_IN[plain].place}", ENTRY_POINTS)
    offered = _offered()
    if plain not in offered:
        raise SetupError(f"There is no family {name}. There are {', '.join([*_BUILT_IN, *sorted(offered)])}.")
    return offered[plain]
