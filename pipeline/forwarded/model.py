"""The base class of a forwarded family. A worker asks it to prepare a job's files and make each output."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from inkmill.pipeline.declared import DeclaredModel, Request
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.forwarded.upstream import Upstream


@dataclass(frozen=True)
class Errand:
    """All that a family needs, beside the request, to fetch one output from the upstream."""

    upstream: Upstream
    files: Sequence[bytes]  # The job's files, as `prepare` returned them.
    seed: int  # The job's seed plus this output's index.
    model_name: str  # What clients call the model.
    write: Callable[[str], None]  # Adds to the job's text.
    play: Callable[[str, bytes], Awaitable[None]]  # Passes a content type and the next audio to listeners.


class ForwardedModel(DeclaredModel[Request]):
    """A model that runs on another server, the upstream. Its `source` is the name that it has there."""

    def forwarded(self) -> "ForwardedModel[Any]":
        return self

    def prepare(self, files: Sequence[bytes]) -> Sequence[bytes]:
        """Convert a job's files to the form in which the upstream gets them. It may block."""
        return files

    @abstractmethod
    async def make(self, request: Request, errand: Errand) -> Artifact:
        """Fetch one output. The call may be canceled at any moment.

        Raise UpstreamFault to have the job tried again, and InputError to fail it at once.
        """


@runtime_checkable
class Forwardable(Protocol):
    """A model that a worker may forward: a `ForwardedModel`, or a native model that has one as its twin."""

    def forwarded(self) -> ForwardedModel[Any]: ...
