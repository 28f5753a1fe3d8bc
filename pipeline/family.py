"""All that the API knows of a model: what it accepts, and what a request will cost. No torch here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from pydantic import BaseModel, JsonValue

from inkmill.pipeline.engine import Engine, EngineOptions

if TYPE_CHECKING:
    from inkmill.pipeline.weights.headers import Header


@dataclass(frozen=True)
class Limits:
    """The operator's bounds on one request."""

    max_images: int = 4
    max_image_bytes: int = 30_000_000
    max_image_pixels: int = 64_000_000
    max_side: int = 4096
    max_output_pixels: int = 4_500_000
    max_prompt_characters: int = 16_000
    max_n: int = 10
    max_steps: int = 200
    no_writing: bool = False


class LoraStore(Protocol):
    """The operator's LoRA files, by name. Both calls may block."""

    def versions(self) -> Mapping[str, float]:
        """Each name, with a number that changes when its file does."""

    def read(self, name: str) -> bytes | None: ...


@dataclass(frozen=True)
class Link:
    """A file that a request names: a data URL, bare base64, an http(s) URL or `job:ID/INDEX`."""

    field: str
    source: str
    index: int | None = None  # its place, if the field is a list

    @property
    def param(self) -> str:
        """Where it stands in the request, such as `input.images[2]`."""
        return f"input.{self.field}" if self.index is None else f"input.{self.field}[{self.index}]"


@dataclass(frozen=True)
class Attachment:
    """A link's content, as the API fetched it."""

    data: bytes
    label: str  # the short reference that the job shows in its place
    seed: int | None = None  # the seed that made it, if it is an earlier job's output


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check, with nothing left to chance."""

    input: dict[str, JsonValue]  # every default filled in, the seed drawn, files as their labels
    warnings: list[str]
    outputs: int
    steps: int  # for each output
    cost: float  # GPU-seconds on an H100; `Engine.pace` converts it for a worker's own device
    native_only: bool = False  # A worker that forwards to an upstream cannot run it.


class Model(Protocol):
    """One checkpoint of a family. Opening it reads small configuration files, never weights."""

    @property
    def family(self) -> str: ...

    @property
    def description(self) -> str:
        """What it is and what it can draw, for its card and the start-up banner."""

    @property
    def input_type(self) -> type[BaseModel]:
        """The one declaration of `input`, with this checkpoint's defaults and the operator's limits."""

    def features(self) -> dict[str, JsonValue]:
        """More fields for its card, such as whether it can write. It may block."""

    def parse(self, request: Mapping[str, JsonValue]) -> Any:
        """Check all that can be checked without the files, and give an `input_type`. Raises InputError."""

    def links(self, parsed: Any) -> list[Link]:
        """The files that it names."""

    def plan(self, parsed: Any, attachments: Sequence[Attachment]) -> Plan:
        """Finish checking, given one attachment a link. It decodes files, so it blocks. Raises InputError."""


@runtime_checkable
class NativeModel(Model, Protocol):
    """One that runs on the worker's own device. A `ForwardedModel` may be one too."""

    def check_device(self, options: EngineOptions) -> None:
        """Raise SetupError, before any download, if the device cannot hold or run this model."""

    def load(self, options: EngineOptions) -> Engine:
        """Import torch and put the weights on the device. Raises SetupError."""


@runtime_checkable
class SpeakingModel(Protocol):
    """A model with voices to choose from."""

    @property
    def presets(self) -> Sequence[str]:
        """The names of its own voices, if they are known."""

    @property
    def clones(self) -> bool:
        """Whether it takes `ref_audio`, `ref_text` and `x_vector_only_mode`, and so a key's own voices."""


def clones(model: Model) -> bool:
    return bool(getattr(model, "clones", False))


@runtime_checkable
class AdaptableModel(Protocol):
    """A model for which a key may upload adapters."""

    def check_lora(self, header: "Header") -> None:
        """Raise ValueError, with the reason, if a file with this header does not fit."""


@runtime_checkable
class CalibratedModel(Protocol):
    """A native model whose plans depend on which weights its workers have."""

    def note_weights(self) -> None:
        """Tell the APIs which weights this worker has loaded. It may block."""


@runtime_checkable
class ModelWithKernels(Protocol):
    """A native model whose kernels `inkmill doctor` can try before any weights are fetched."""

    def try_kernels(self, options: EngineOptions) -> str:
        """Prove them on the device, and say what was found. Raises SetupError."""
