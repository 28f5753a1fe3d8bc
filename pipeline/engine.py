"""All that a worker knows of a loaded model: prepare, step, finish, cost. No torch here."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Protocol

from pydantic import JsonValue


@dataclass(frozen=True)
class EngineOptions:
    """The operator's choices. `None` picks CUDA and bf16 where there is a GPU, else the CPU and fp32."""

    model_name: str = ""  # written into each output's metadata
    model_named: bool = True  # False if the checkpoint is only its family's default
    device: str | None = None
    precision: str | None = None
    encoder_precision: str | None = None
    keep_bf16: tuple[str, ...] = ()  # patterns for the layers that fp8 and int8 leave alone
    prefix_fp8: str = "none"  # or "values", or "both" for keys and values
    kernels: str | None = None  # hopper, fused or plain, in place of the fastest that can run
    gpus: int = 1  # that share each step
    no_writing: bool = False  # leave out the encoder's text head
    offload: bool = False  # keep the encoder's layers in host memory
    cache_gib: float = 16.0  # for prefixes and references kept across jobs
    memory_gib: float | None = None  # use no more of the device than this
    transformer: str | None = None  # a single file, on disk or on the hub, that replaces this part
    text_encoder: str | None = None
    vae: str | None = None


@dataclass(frozen=True)
class Provenance:
    """What a job's `run` records of the engine that made it."""

    revision: str | None
    device: str
    precision: str
    encoder_precision: str
    keep_bf16: tuple[str, ...] = ()
    prefix_fp8: str = "none"
    gpus: int = 1
    files: Mapping[str, str] = field(default_factory=dict)  # the SHA-256 of each single file, by its part


@dataclass(frozen=True)
class Artifact:
    """A finished file."""

    data: bytes
    content_type: str
    extension: str
    width: int
    height: int  # both 0 where it is not a picture
    seed: int
    details: Mapping[str, JsonValue] = field(default_factory=dict)  # more fields for its entry in `output`


class Frame(Protocol):
    """A result that may still be on its way from the device."""

    def encode(self) -> Artifact:
        """Wait for it and make the file. Call it off the device's thread. Raises GenerationError."""


class Sample:
    """One output in the making. A subclass sets `steps`, and whichever defaults do not suit it."""

    steps: int
    step: int = 0
    index: int = 0  # Its place in the job's `output`.

    @property
    def tokens(self) -> int:
        """The rows that it adds to a step, guidance included. It is 0 while it is writing text."""
        return 1

    @property
    def step_cost(self) -> float:
        """The cost of one of its remaining steps, in the unit of `Plan.cost`."""
        return 0.0

    @property
    def finish_cost(self) -> float:
        """The cost of decoding it, in the same unit."""
        return 0.0


class Task:
    """A job with all its CPU work done. A subclass sets `samples` and `cost`."""

    samples: Sequence[Sample]
    cost: float  # All of it, in the unit of `Plan.cost`.
    memory_bytes: int = 0  # The most that it holds on the device, from `start` to `release`.
    lora_digests: Mapping[str, str] = MappingProxyType({})  # The SHA-256 of each LoRA's file, by its name.

    @property
    def gpu_seconds(self) -> float:
        """Its share of the device's time so far. Any thread may ask."""
        return 0.0

    @property
    def lasts_seconds(self) -> float:
        """If it is played as it is made, for how long what it has made so far plays."""
        return 0.0

    @property
    def text(self) -> str:
        """All that the model has written for it so far. It only ever grows, and any thread may ask."""
        return ""


class Engine(ABC):
    """A model resident on one device. A subclass sets `provenance`, and writes the three abstract methods.

    `prepare` may be called from any thread, and the other methods only from the one that owns the device.
    They raise GenerationError when the work that they were given failed, and DeviceFault when the device did.
    """

    provenance: Provenance
    token_budget: int = 1  # The rows in a step past which this device stops gaining.
    streams: int = 0  # If its jobs are played as they are made, how many it can keep supplied at once.
    memory_bytes: int = 0  # What all started tasks may hold together.
    pace: float = 1.0  # Seconds on this device for one unit of cost, as `warm_up` measured it.

    def warm_up(self) -> None:
        """Compile and run everything once, so that the first job is as fast as any other."""
        return

    @abstractmethod
    def prepare(
        self, request: Mapping[str, JsonValue], files: Sequence[bytes], *, owner: str, indexes: Sequence[int]
    ) -> Task:
        """Ready the outputs `indexes` of a `Plan.input`. Caches are shared only within one `owner`.

        Raises InputError, also for a job that could never fit in this device's memory.
        """

    def start(self, task: Task) -> None:
        """Compute what the task's steps share."""
        return

    @abstractmethod
    def step(self, samples: Sequence[Sample]) -> None:
        """Advance each sample by one step, in one pass. If it fails, none has moved.

        With `streams`, a sample that has just joined may take a second call to move.
        """

    def preview(self, sample: Sample) -> Frame | None:
        """A small, cheap guess at the result, if the engine can make one. It changes nothing."""
        return None

    @abstractmethod
    def finish(self, sample: Sample) -> Frame:
        """Decode a sample that has taken all its steps."""

    def release(self, task: Task) -> None:
        """Free all that the task holds, whether or not it was started or finished."""
        return
