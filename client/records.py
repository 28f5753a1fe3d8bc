"""What the service answers. Fields that a newer service adds are kept in `raw`."""

from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, Self, TypeVar

Json = dict[str, Any]
Status = Literal["queued", "running", "succeeded", "failed", "canceled"]
Priority = Literal["high", "normal", "low"]
Record = TypeVar("Record", bound="Job | Output | Failure | Model | Plan")


@dataclass(frozen=True)
class Output:
    """One file that a job made. Give it as an input to use it again with no upload."""

    job_id: str
    index: int
    url: str | None = field(repr=False)  # None once the file has expired
    key: str = field(repr=False)
    content_type: str
    width: int | None  # None, like `height`, where it is not a picture
    height: int | None
    seed: int
    bytes: int
    sha256: str = field(repr=False)
    raw: Json = field(repr=False, compare=False)  # with what the model adds, such as `finish_reason`


@dataclass(frozen=True)
class Failure:
    code: str
    message: str
    param: str | None


@dataclass(frozen=True)
class Progress:
    """Where a job stands: its place while it is queued, and then its steps."""

    status: Status
    queue_position: int | None
    eta_seconds: float | None
    waiting_for_worker: bool
    step: int
    steps: int

    @classmethod
    def parse(cls, data: Json) -> Self:
        counts = data.get("progress") or {}
        place = data.get("queue_position"), data.get("eta_seconds"), data.get("waiting_for_worker", False)
        return cls(data["status"], *place, counts.get("step", 0), counts.get("steps", 0))


@dataclass(frozen=True)
class Preview:
    """A small guess at output `index`, as a picture file."""

    index: int
    step: int
    content_type: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Text:
    """All that has been written so far. `delta` follows the last `Text`, or replaces it if `restarted`."""

    text: str
    delta: str
    restarted: bool


@dataclass(frozen=True)
class Job:
    id: str
    status: Status
    model: str
    input: Json
    warnings: list[str]
    progress: Progress
    output: list[Output]
    text: str | None
    revised_prompt: str | None
    error: Failure | None
    attempts: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    timings: dict[str, float]
    metadata: Json
    run: Json | None
    raw: Json = field(repr=False)

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")

    @classmethod
    def parse(cls, data: Json) -> Self:
        moments = ("created_at", "started_at", "finished_at")
        outputs = enumerate(data.get("output") or [])
        return build(
            cls,
            data,
            progress=Progress.parse(data),
            output=[build(Output, output, job_id=data["id"], index=index) for index, output in outputs],
            error=build(Failure, data["error"]) if data.get("error") else None,
            **{name: datetime.fromisoformat(data[name]) for name in moments if data.get(name)},
        )


Event = Progress | Preview | Text | Job


@dataclass(frozen=True)
class Page:
    """Jobs, newest first. Pass `next` as `cursor` for the ones before them."""

    data: list[Job]
    next: str | None


@dataclass(frozen=True)
class Plan:
    """What a request would run as: its input with every default filled in."""

    model: str
    input: Json
    warnings: list[str]


@dataclass(frozen=True)
class Model:
    id: str
    default: bool
    description: str
    writes: bool | None
    loras: list[str] | None
    input_schema: Json = field(repr=False)
    raw: Json = field(repr=False)


@dataclass(frozen=True)
class Webhook:
    """A verified delivery. `id` is the same on every retry, so it can drop repeats."""

    id: str
    type: str
    job: Job


def build(record: type[Record], data: Json, **parsed: object) -> Record:
    values: Json = {**data, "raw": data, **parsed}
    known: Json = {each.name: values.get(each.name) for each in fields(record)}
    return record(**known)
