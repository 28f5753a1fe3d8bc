"""What the service answers. Fields that a newer service adds are kept in `raw`."""

from dataclasses import dataclass, field, fields
from datetime import date, datetime
from typing import Any, Literal, Self, TypeVar

Json = dict[str, Any]
Status = Literal["queued", "running", "succeeded", "failed", "canceled"]
Priority = Literal["high", "normal", "low"]
Record = TypeVar(
    "Record", bound="Job | Output | Failure | Model | Plan | Group | File | Lora | Voice | Usage | ApiKey"
)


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
    """Why a job failed."""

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
    waiting_for_model: bool = False
    model_not_loaded: bool = False

    @classmethod
    def parse(cls, data: Json) -> Self:
        counts = data.get("progress") or {}
        place = data.get("queue_position"), data.get("eta_seconds"), data.get("waiting_for_worker", False)
        steps = counts.get("step", 0), counts.get("steps", 0)
        model = data.get("waiting_for_model", False), data.get("model_not_loaded", False)
        return cls(data["status"], *place, *steps, *model)


@dataclass(frozen=True)
class Preview:
    """A small picture file that shows output `index` as it stands at this step."""

    index: int
    step: int
    content_type: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Text:
    """All that the model has written. `delta` is the new part, or all of it if `restarted`."""

    text: str
    delta: str
    restarted: bool


@dataclass(frozen=True)
class Job:
    """A job as it stood when it was read. Give it as an input to use its first output."""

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
    owner: str | None = None
    group: str | None = None
    destination: str | None = None
    gpu_seconds: float | None = None
    events_url: str | None = field(default=None, repr=False, compare=False)  # needs no key, and expires

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")

    @classmethod
    def parse(cls, data: Json) -> Self:
        outputs = enumerate(data.get("output") or [])
        return build(
            cls,
            data,
            progress=Progress.parse(data),
            output=[build(Output, output, job_id=data["id"], index=index) for index, output in outputs],
            error=build(Failure, data["error"]) if data.get("error") else None,
            **_moments(data, "created_at", "started_at", "finished_at"),
        )


Event = Progress | Preview | Text | Job


@dataclass(frozen=True)
class Page:
    """A page of jobs, newest first. Pass `next` as `cursor` to get older ones."""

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
    """A model that the service offers. `input_schema` describes its fields."""

    id: str
    default: bool
    description: str
    writes: bool | None
    loras: list[str] | None
    input_schema: Json = field(repr=False)
    raw: Json = field(repr=False)


@dataclass(frozen=True)
class Group:
    """Jobs that were submitted under one name. It has `ended` once it is closed and all its jobs have."""

    name: str
    closed: bool
    ended: bool
    counts: dict[Status, int]
    raw: Json = field(repr=False, compare=False)

    @property
    def unfinished(self) -> int:
        return self.counts["queued"] + self.counts["running"]


@dataclass(frozen=True)
class File:
    """An upload. Give it as an input, to any number of jobs."""

    id: str
    name: str
    bytes: int
    sha256: str = field(repr=False)
    raw: Json = field(repr=False)

    @property
    def link(self) -> str:
        return f"file:{self.id}"


@dataclass(frozen=True)
class Lora:
    """An adapter that this key keeps."""

    name: str
    bytes: int
    raw: Json = field(repr=False, compare=False)


@dataclass(frozen=True)
class Voice:
    """A preset, or a recording that this key keeps. Give it, or its name, as an input's `voice`."""

    id: str
    name: str
    type: Literal["preset", "audio_sample"]
    ref_text: str | None
    raw: Json = field(repr=False, compare=False)


@dataclass(frozen=True)
class Usage:
    """What one key used of one model on one UTC day."""

    date: date
    owner: str
    model: str
    jobs: int
    outputs: int
    megapixels: float
    gpu_seconds: float
    audio_seconds: float
    characters: int
    label: str | None
    raw: Json = field(repr=False)

    @classmethod
    def parse(cls, data: Json) -> Self:
        return build(cls, data, date=date.fromisoformat(data["date"]))


@dataclass(frozen=True)
class ApiKey:
    """An API key and its limits. `key` is the secret, which is given only on creating or rotating it."""

    id: str
    label: str
    operator: bool
    max_waiting: int | None
    max_running: int | None
    per_minute: int | None
    monthly_gpu_seconds: float | None
    max_stored_bytes: int | None
    max_priority: Priority
    created_at: datetime | None
    revoked_at: datetime | None
    key: str | None = field(repr=False)
    raw: Json = field(repr=False)

    @classmethod
    def parse(cls, data: Json) -> Self:
        return build(cls, data, **_moments(data, "created_at", "revoked_at"))


@dataclass(frozen=True)
class Webhook:
    """A verified delivery. `id` is the same on every retry, so it can drop repeats."""

    id: str
    type: str
    job: Job


@dataclass(frozen=True)
class GroupWebhook:
    """A verified delivery of the type `group.ended`."""

    id: str
    type: str
    group: Group


def _moments(data: Json, *names: str) -> dict[str, datetime]:
    return {name: datetime.fromisoformat(data[name]) for name in names if data.get(name)}


def build(record: type[Record], data: Json, **parsed: object) -> Record:
    """Make a record from the service's JSON. Fields that it does not declare are kept only in `raw`."""
    values: Json = {**data, "raw": data, **parsed}
    known: Json = {each.name: values.get(each.name) for each in fields(record)}
    return record(**known)
