"""Says which of the models in `--models` would be on a device together, from their configurations alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from inkmill.pipeline.diffusion.model import PictureModel
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Model
from inkmill.worker.shared.seats import CACHES_SHARE

_OTHER_MODEL_BYTES = 10 * 2**30  # about what the largest Qwen3-TTS takes on a large card, with its graphs


@dataclass(frozen=True)
class Need:
    """The memory that a model would take alone."""

    total_bytes: int
    common_bytes: int = 0  # It is held once among models that have the same encoder.
    encoder: str = ""  # its configuration

    @classmethod
    def of(cls, model: Model, options: EngineOptions) -> "Need":
        if not isinstance(model, PictureModel):
            return cls(_OTHER_MODEL_BYTES)
        architecture = model.architecture
        encoder = repr(getattr(architecture, "encoder", None))
        return cls(architecture.least_memory_bytes(options), architecture.common_bytes(options), encoder)


def describe_sharing(needs: Mapping[str, Need], device_bytes: int) -> str:
    """If they do not all stay resident, it says how each pair fares."""
    room_bytes = device_bytes * (1 - CACHES_SHARE)
    groups: list[Sequence[str]] = [list(needs)]
    findings = []
    if len(needs) > 2 and _shared_bytes(list(needs.values())) > room_bytes:
        findings.append("They do not all fit at once.")
        groups = list(combinations(needs, 2))
    for names in groups:
        group = [needs[name] for name in names]
        if sum(need.total_bytes for need in group) <= room_bytes:
            outcome = "stay resident together"
        elif _shared_bytes(group) <= room_bytes:
            outcome = "stay resident together, if the encoders that look alike have the same weights"
        else:
            outcome = "take turns"
        findings.append(f"{', '.join(names[:-1])} and {names[-1]} {outcome}.")
    return " ".join([*findings, "That is an estimate: a worker logs what it finds."])


def _shared_bytes(needs: Sequence[Need]) -> int:
    common = {need.encoder: need.common_bytes for need in needs}
    return sum(need.total_bytes - need.common_bytes for need in needs) + sum(common.values())
