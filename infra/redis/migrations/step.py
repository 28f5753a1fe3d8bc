"""What a step of a migration is given."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from inkmill.infra.redis.database import Database


class Files(Protocol):
    """The store. Every call blocks."""

    def put(self, key: str, data: bytes, content_type: str) -> None: ...

    def get(self, key: str) -> bytes | None: ...

    def exists(self, key: str) -> bool: ...

    def scan(self, folder: str) -> Iterator[Any]:
        """Each file has a `key` and a `size`."""

    def move(self, source: str, target: str) -> bool: ...


@dataclass(frozen=True)
class ModelFacts:
    family: str
    fields: Collection[str]
    defaults: Mapping[str, Any]  # those that its checkpoint's own file sets


class Models(Protocol):
    """What only the pipeline can tell about a job's input. Every call may block."""

    def facts(self, model: str) -> ModelFacts | None:
        """None if the settings do not declare that model."""

    def lora_defaults(self, name: str) -> Mapping[str, Any]: ...

    def has_clear_pixels(self, picture: bytes) -> bool: ...


@dataclass(frozen=True)
class Context:
    database: Database
    store: Files
    models: Models
    adopt_store: bool
    stage: str = ""  # what Redis gives as its format during this step
    next_stage: str = ""

    async def script(self, name: str, /, **arguments: Any) -> Any:
        """Run a script. It raises FormatChanged instead if another process has finished this step."""
        return await self.database.script(name, format=self.stage, **arguments)


Step = Callable[[Context], Awaitable[None]]
