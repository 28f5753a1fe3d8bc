"""The models that this API serves."""

from collections import UserDict
from collections.abc import Collection, Mapping, Sequence

from inkmill.infra.errors import BadRequest
from inkmill.pipeline.family import Model
from inkmill.pipeline.validation import shown


class Models(UserDict[str, Model]):
    def __init__(self, declared: Mapping[str, Model], sharing: Sequence[str] = ()) -> None:
        """`sharing` names the models that one worker serves together, even any that could not be opened."""
        super().__init__(declared)
        self.sharing = sharing
        self.failed: Collection[str] = ()  # Every worker of these has failed to load them.
        # A worker that brings a second model must not break the callers who name none.
        self.default = next(iter(declared)) if len({*declared, *sharing}) == 1 else None

    def add(self, name: str, model: Model) -> None:
        self.data = {**self.data, name: model}  # A route may be going through the old ones.

    @property
    def not_loaded(self) -> list[str]:
        return [name for name in self.sharing if name in self.failed or name not in self]

    def choose(self, name: str | None) -> tuple[str, Model]:
        name = self.default if name is None else name
        if name in self.not_loaded:
            message = f"The model {name} failed to load. `inkmill status` shows an operator why."
            raise BadRequest(message, param="model", code="model_not_loaded")
        if name is None or name not in self:
            message = f"model is {shown(name)}, but this server has {', '.join(self)}."
            raise BadRequest(message, param="model", code="model_not_found")
        return name, self[name]
