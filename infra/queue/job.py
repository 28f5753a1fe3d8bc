"""A job, as Redis holds it. Only the scripts in `lua/` change one."""

import hashlib
import re
import secrets
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, JsonValue

ID_PATTERN = re.compile(r"job_[0-9a-f]{28}")


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELED = "canceled"

    @property
    def ended(self) -> bool:
        return self not in (Status.QUEUED, Status.RUNNING)

    @property
    def in_rq(self) -> str:
        return {Status.RUNNING: "started", Status.SUCCEEDED: "finished"}.get(self, self.value)


_FROM_RQ = {status.in_rq: status for status in Status}


class Priority(StrEnum):
    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"

    def outranks(self, other: "Priority") -> bool:
        return list(Priority).index(self) < list(Priority).index(other)


class Record(BaseModel):
    """Stored JSON. The fields that only the scripts read are skipped."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Source(Record):
    """Where one of a job's files comes from."""

    label: str  # the short reference that the job shows in its place
    seed: int | None = None  # the seed that made it, if it is an earlier job's output
    parent: str | None = None  # the unfinished job whose output it will be
    index: int = 0  # which of the parent's outputs it is


class Order(Record):
    """What was asked for. Only a blocked job's order changes: it is planned once its files exist."""

    input: dict[str, JsonValue]
    files: list[str] = []  # the store's keys of the input's attachments
    outputs: int
    steps: int  # for each output
    warnings: list[str] = []
    metadata: dict[str, JsonValue] = {}
    webhook: str | None = None
    base_url: str = ""  # where the owner reached the API, for the links in a webhook
    destination: str | None = None  # for its first output, within the owner's folder
    moderated: bool = False
    listened: bool = False  # Its caller hears the audio while it is made.
    sources: list[Source] = []  # one for each file, until the job has been planned

    @property
    def parents(self) -> list[str]:
        return list(dict.fromkeys(source.parent for source in self.sources if source.parent))


class Output(Record):
    index: int
    key: str
    content_type: str
    width: int
    height: int  # both 0 where it is not a picture
    seed: int
    bytes: int
    sha256: str
    details: dict[str, JsonValue] = {}  # more fields for its entry in `output`


class Failure(Record):
    message: str
    type: str = "server_error"
    param: str | None = None
    code: str


class Run(Record, extra="allow"):
    """What made the outputs. An engine adds whichever of its options affect them."""

    version: str | None = None  # of inkmill; it is null, like `worker`, for a job that 0.1.0 ran
    worker: str | None = None
    revision: str | None
    device: str
    precision: str
    gpu_seconds: float
    largest_batch: int
    files: dict[str, str] = {}  # the SHA-256 of each single file that replaces a part of the checkpoint
    loras: dict[str, str] = {}  # the SHA-256 of each LoRA, by its name


class TimedRun(Run):
    """A run as it is stored."""

    timings: dict[str, float] = {}  # of the latest attempt


class Delivery(Record):
    """How a job's webhook has fared."""

    status: Literal["pending", "delivered", "failed"] = "pending"
    attempts: int = 0
    last_status_code: int | None = None
    last_error: str | None = None
    last_attempt_at: float | None = None
    next_attempt_at: float | None = None


class Preview(Record):
    data: bytes
    content_type: str
    width: int
    height: int
    index: int  # which output it is a preview of
    step: int


class Job(Record):
    """A job at one moment. Times are seconds since the epoch, on Redis's clock."""

    id: str
    serial: int = 0  # It orders submissions, also across a restore of Redis.
    owner: str
    model: str
    priority: Priority
    status: Annotated[Status, BeforeValidator(_FROM_RQ.get)]
    order: Json[Order] = Field(repr=False)
    cost: float
    native_only: bool = False  # A worker that forwards to an upstream cannot run it.
    group: str | None = None
    blocked: Annotated[list[str], BeforeValidator(str.split)] = []  # the parents that it still waits for
    parent_seeds: Json[dict[int, int]] = {}  # the seeds of its parents' outputs, by position in its files
    retried_as: str | None = None  # the latest job that repeats it
    gpu_seconds: float = 0  # what its owner has been billed
    attempts: int = 0
    alone: bool = False  # It was in a crash, so it shares a worker with no other job.
    token: str = ""  # identifies the present claim; a worker must show it to change the job
    step: int = 0
    text: str = ""  # all that the model has written so far
    playing: str | None = None  # the content type of the audio that its claim is passing to listeners
    outputs: list[Json[Output]] = Field(default=[], alias="kept")
    placed: Json[list[str]] = []  # each output's key in `destinations/`; with these it cannot be canceled
    displaced: Json[list[int]] = []  # the outputs whose destinations another job has won
    files_expired: bool = False
    error: Json[Failure] | None = None
    run: Json[TimedRun] | None = None
    delivery: Json[Delivery] | None = None
    resent: float | None = None  # when its owner last asked for the webhook again
    created: float
    started: float | None = None
    finished: float | None = None
    deadline: float | None = None
    # Worked out when it is read.
    position: int | None = None
    eta_seconds: float | None = None
    waiting_for_worker: bool = False
    waiting_for_model: bool = False
    previewed: bool = False
    moderated: bool = False  # The installation had a moderation service when it was claimed.

    @property
    def written(self) -> str:
        """What the model wrote. A stored answer goes before `text`, which a crash may have cut short."""
        return answer if isinstance(answer := self.detail("text"), str) else self.text

    def detail(self, name: str) -> JsonValue:
        """One of its first output's details."""
        return self.outputs[0].details.get(name) if self.outputs else None


def new_id(owner: str, idempotency_key: str | None) -> str:
    """The same idempotency key gives the same id, so a repeated request finds the first one's job."""
    if idempotency_key is None:
        return f"job_{secrets.token_hex(14)}"
    return "job_" + hashlib.sha256(f"{owner}\n{idempotency_key}".encode()).hexdigest()[:28]
