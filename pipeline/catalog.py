"""From what an operator types after `--family` and `--model` to the model that serves it."""

from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.config import ConfigFile, ModelIndex
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Limits, LoraStore, Model

Family = Callable[[str, str | None, Limits, LoraStore | None], Model]  # like `open_model`

ENTRY_POINTS = "inkmill.families"
DEFAULT_FAMILY = "qwen-image-2.1"
DEFAULT_MODEL = "Qwen/Qwen-Image-2.1"

# Each family's place under inkmill.pipeline, and the model that it serves unless told another.
_BUILT_IN = {
    DEFAULT_FAMILY: ("families.qwen_image_21.model:QwenImage21", DEFAULT_MODEL),
    "qwen-image": ("families.qwen_image.model:QwenImage", "Qwen/Qwen-Image-2512"),
    "qwen-image-edit": ("families.qwen_image.edit:QwenImageEdit", "Qwen/Qwen-Image-Edit-2511"),
    "hunyuan-image-3.0": ("forwarded.hunyuan_image:HunyuanImage", "tencent/HunyuanImage-3.0-Instruct"),
    "qwen3-tts": ("families.qwen3_tts.model:Qwen3Tts", "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice"),
    "openai-image": ("forwarded.openai_image:OpenAIImage", None),
}
# The native family for each name that a checkpoint's model_index.json may give its pipeline.
_BY_PIPELINE = {
    "QwenImage21Pipeline": DEFAULT_FAMILY,
    "QwenImagePipeline": "qwen-image",
    "QwenImageEditPlusPipeline": "qwen-image-edit",
}


class _Root(ConfigFile):
    """config.json, which a checkpoint in transformers' layout has."""

    model_type: str | None = None


def open_model(source: str, revision: str | None, limits: Limits, loras: LoraStore | None = None) -> Model:
    """Open a hub id, a folder or `sandbox`, in the native family that its configuration names.

    Raises SetupError.
    """
    checkpoint = Checkpoint.locate(source, revision)
    if checkpoint.has("config.json") and checkpoint.read("config.json", _Root).model_type == "qwen3_tts":
        return find_family("qwen3-tts")(source, revision, limits, loras)
    pipeline = checkpoint.read("model_index.json", ModelIndex).pipeline
    if pipeline not in _BY_PIPELINE:
        raise SetupError(
            f"In model_index.json of the model {source}, _class_name is {pipeline}, but the native families "
            f"run {', '.join(_BY_PIPELINE)}. For another model, give --family and --upstream."
        )
    return find_family(_BY_PIPELINE[pipeline])(source, revision, limits, loras)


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
    if name not in _BUILT_IN or not (source := _BUILT_IN[name][1]):
        raise SetupError(
            f"The family {name} has no default model. Name one with --model, or as {name}:MODEL."
        )
    return source


def _find(name: str) -> EntryPoint:
    if (plain := name.lower()) in _BUILT_IN:
        return EntryPoint(plain, f"inkmill.pipeline.{_BUILT_IN[plain][0]}", ENTRY_POINTS)
    offered = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINTS)}
    if plain not in offered:
        raise SetupError(f"There is no family {name}. There are {', '.join([*_BUILT_IN, *sorted(offered)])}.")
    return offered[plain]
