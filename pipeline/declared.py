"""A base for families whose checks all follow from a declaration of their input. No torch here."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)
from pydantic.config import JsonDict

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Attachment, Limits, Link, LoraStore, Plan
from inkmill.pipeline.validation import shown, validate

ImageLink = Annotated[str, Field(json_schema_extra={"format": "uri", "contentMediaType": "image/*"})]
AudioLink = Annotated[str, Field(json_schema_extra={"format": "uri", "contentMediaType": "audio/*"})]
LONG_TEXT: JsonDict = {"format": "textarea"}
ADDED: JsonDict = {"x-folded": True}  # It marks an extra field. The console shows it under "More settings".


class Declaration(BaseModel):
    """Fields that refuse an unknown name, and take null for their default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            name: given for name, given in value.items() if given is not None or name not in cls.model_fields
        }

    @field_validator("*", mode="before")
    @classmethod
    def _no_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("should not be true or false")  # Python would take it for 0 or 1
        return value

    @field_validator("seed", mode="before", check_fields=False)
    @classmethod
    def _minus_one_draws_a_seed(cls, value: Any) -> Any:
        """A seed of -1 asks for a random one, as it does in other tools."""
        return None if value in (-1, "-1") and cls.model_fields["seed"].default is None else value

    @field_validator("output_format", mode="before", check_fields=False)
    @classmethod
    def _format_as_others_spell_it(cls, value: Any) -> Any:
        """Replicate and vLLM-Omni take `jpg`."""
        return {"jpg": "jpeg"}.get(value.lower(), value.lower()) if isinstance(value, str) else value


class Turn(Declaration):
    role: Literal["user", "assistant"]
    content: str = Field(min_length=1)


Request = TypeVar("Request", bound=Declaration)


class DeclaredModel(ABC, Generic[Request]):
    """A `Model` made from `request_type`. It handles `seed`, `n` and `num_inference_steps` itself."""

    family: str
    description: str
    request_type: type[Request]
    file_fields: ClassVar[Sequence[str]] = ()  # each holds a link, or a list of them
    native_fields: ClassVar[frozenset[str]] = frozenset()  # those that no upstream can be sent

    def __init__(
        self,
        source: str,
        revision: str | None = None,
        limits: Limits | None = None,
        loras: LoraStore | None = None,
    ) -> None:
        self.source = source
        self.limits = limits or Limits()
        declared = self.request_type
        bounds = self.bounds()
        fields: dict[str, Any] = {
            name: Annotated[field.annotation, field, bounds[name]]
            for name, field in declared.model_fields.items()
            if name in bounds
        }
        self.input_type = create_model(
            declared.__name__, __base__=declared, __doc__=declared.__doc__, **fields
        )

    def bounds(self) -> dict[str, Any]:
        """A `Field` for each name that this checkpoint or the operator's limits narrow."""
        texts = ("prompt", "negative_prompt", "system_prompt")
        return {name: Field(max_length=self.limits.max_prompt_characters) for name in texts} | {
            "n": Field(le=self.limits.max_n)
        }

    def check_tokenizer(self) -> None:
        """Open the checkpoint's tokenizer and template, if it has them, but no weights. Raises SetupError."""
        return

    def check(self, request: Request) -> None:
        """Refuse what no single field shows to be wrong. Raises InputError."""
        return

    def complete(self, request: Request, files: Sequence[bytes], warnings: list[str]) -> Request:
        """Check the files, fill in what depends on them, and add to `warnings`. Raises InputError."""
        return request

    @abstractmethod
    def cost(self, request: Request) -> float:
        """Roughly the GPU-seconds of one output. Only proportions matter: the fleet learns the scale."""

    def steps(self, request: Request) -> int:
        return getattr(request, "num_inference_steps", None) or 1

    def features(self) -> dict[str, JsonValue]:
        return {}

    def is_native_only(self, filled: Mapping[str, JsonValue]) -> bool:
        """Whether a plan's input asks for something that an upstream cannot do."""
        declared = self.request_type.model_fields
        return any(filled[name] != declared[name].default for name in self.native_fields & filled.keys())

    def parse(self, request: Mapping[str, JsonValue]) -> Request:
        parsed = validate(self.input_type, request, under="input")
        self.check(parsed)
        return parsed

    def links(self, parsed: Request) -> list[Link]:
        links = []
        for name in self.file_fields:
            if isinstance(value := getattr(parsed, name), list):
                links += [Link(name, source, index) for index, source in enumerate(value)]
            elif value is not None:
                links.append(Link(name, value))
        return links

    def plan(self, parsed: Request, attachments: Sequence[Attachment]) -> Plan:
        warnings: list[str] = []
        parsed = self.complete(parsed, [file.data for file in attachments], warnings)
        filled, labels = parsed.model_dump(mode="json"), (file.label for file in attachments)
        for name in self.file_fields:
            if value := filled[name]:
                filled[name] = [next(labels) for _ in value] if isinstance(value, list) else next(labels)
        outputs = filled.get("n", 1)
        return self.seeded_plan(filled, warnings, self.steps(parsed), outputs * self.cost(parsed))

    def seeded_plan(self, filled: dict[str, Any], warnings: list[str], steps: int, cost: float) -> Plan:
        if filled.get("seed", 0) is None:
            filled["seed"] = secrets.randbits(31)
        return Plan(filled, warnings, filled.get("n", 1), steps, cost, self.is_native_only(filled))


def refusal(request: Declaration, name: str, rule: str) -> InputError:
    """The error for one field, as in `input.n is 3, but RULE.`"""
    return InputError(f"input.{name} is {shown(getattr(request, name))}, but {rule}.", param=f"input.{name}")


def idle(request: Declaration, names: Iterable[str], why: str) -> list[str]:
    """A warning for each of `names` that differs from its default although it has no effect."""
    fields = type(request).model_fields
    return [
        f"input.{name} has no effect {why}."
        for name in names
        if getattr(request, name) != fields[name].default
    ]
