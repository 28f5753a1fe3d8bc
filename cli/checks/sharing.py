"""Says which of the models in `--models` would be on a device together."""

from collections.abc import Mapping
from itertools import combinations

from inkmill.pipeline.diffusion.model import PictureModel
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Model

_OTHER_MODEL_BYTES = 5 * 2**30  # about what the largest Qwen3-TTS takes


def needed_bytes(model: Model, options: EngineOptions) -> int:
    """An estimate, from the model's configuration."""
    if isinstance(model, PictureModel):
        return model.architecture.least_memory_bytes(options)
    return _OTHER_MODEL_BYTES


def describe_sharing(needs: Mapping[str, int], budget_bytes: int) -> str:
    """`needs` has the memory that each would take alone. Weights that they have in common are not counted."""
    if sum(needs.values()) <= budget_bytes:
        return f"By an estimate, {', '.join(needs)} stay resident together."
    pairs = list(combinations(needs, 2))
    together = [pair for pair in pairs if sum(needs[name] for name in pair) <= budget_bytes]
    findings = [f"{first} and {second} stay resident together." for first, second in together]
    findings += [f"{pair[0]} and {pair[1]} take turns." for pair in pairs if pair not in together]
    return " ".join([*findings, "That is an estimate, and more fits if they have weights in common."])
