"""The operator's LoRAs as the API sees them: who may use which, whether they fit, and their default inputs.

No torch here.
"""

import difflib
import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import NamedTuple, Protocol, runtime_checkable

from pydantic import BaseModel, JsonValue, create_model

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import LoraStore
from inkmill.pipeline.lora.format import adapted_layers, is_thin, layer_targets
from inkmill.pipeline.validation import OTHER_NAMES, shown, validate
from inkmill.pipeline.weights.headers import Header, parse_header
from inkmill.pipeline.weights.layouts import Layout

log = logging.getLogger(__name__)
Input = Mapping[str, JsonValue]

_PRIVATE = "private/"
_CALLERS_OWN = ("prompt", "images", "init_image", "mask", "loras", "n")  # No LoRA gives these a default.
# A caller who sets one field of such a group has chosen all of it.
_GROUPS = (("num_inference_steps", "sigmas", "steps_computed"), ("width", "height", "size", "aspect_ratio"))
# As in Qwen-Image-Edit-2511-Lightning-4steps-V1.0-bf16.
_LIGHTNING = re.compile(r"lightning[-_ ]([1-9][0-9]?)[-_ ]?steps?", re.IGNORECASE)


@runtime_checkable
class AnnotatedLoras(LoraStore, Protocol):
    """A store that also has the small files which stand beside a LoRA, as the service's own store does."""

    def read_start(self, name: str, count: int) -> bytes: ...

    def defaults(self, name: str) -> bytes | None: ...

    def peft_config(self, name: str) -> bytes | None: ...


class Applied(NamedTuple):
    request: Input
    slowdown: int  # About how many times as long a pass takes with its LoRAs.


class _Inspection(NamedTuple):
    defaults: Input
    is_thin: bool


class LoraLibrary:
    """Checks the LoRAs that a request names, from their headers alone. Its methods may block."""

    def __init__(self, store: LoraStore | None, layouts: Mapping[str, Layout], input_type: type[BaseModel]):
        self._store = store
        self._targets = layer_targets(layouts)
        self._input_type = input_type
        # An edit model requires pictures, which a LoRA's defaults never hold.
        self._defaults_type = create_model("Defaults", __base__=input_type, images=(list[str], []))
        self._inspect = lru_cache(maxsize=256)(self._inspect_file)

    def names(self) -> list[str]:
        """The names of the LoRAs that every key may use."""
        return names_for(self._store, None) if self._store else []

    def apply(self, request: Input) -> Applied:
        """Refuse a LoRA that cannot be used, and fill in the defaults of the others. Raises InputError."""
        filled = dict(request)
        slowdown = 1
        for param, name, scale in _named(request):
            inspection = self._inspection(param, name)
            if _number(scale) != 0:
                filled.update(_not_chosen(inspection.defaults, filled))
                if not inspection.is_thin:
                    slowdown = 2
        return Applied(filled, slowdown)

    def check_fit(self, header: Header) -> None:
        """Raise ValueError, with the reason, if a file with this header cannot be applied."""
        adapted_layers(header, None, self._targets)

    def _inspection(self, param: str, name: str) -> _Inspection:
        versions = self._store.versions() if self._store else {}
        if (version := versions.get(name)) is None:
            raise _unknown(param, name, self.names())
        try:
            return self._inspect(name, version)
        except ValueError as error:
            raise unusable(param, name, error) from None

    def _inspect_file(self, name: str, _version: float) -> _Inspection:
        """Check a LoRA's header and read its default inputs. `_version` is there for the cache's key."""
        named = _defaults_from_name(name)
        if not isinstance(self._store, AnnotatedLoras):
            # This store cannot give a header alone. The worker checks the file in any case.
            return _Inspection(named, is_thin=True)
        header = parse_header(partial(self._store.read_start, name))
        layers = adapted_layers(header, self._store.peft_config(name), self._targets)
        try:
            given = json.loads(self._store.defaults(name) or "{}")
        except ValueError as error:
            raise ValueError(f"{name}.json beside it is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise ValueError(f"{name}.json beside it should hold an object of default inputs")
        for other in ("steps", "guidance", "guidance_scale"):
            if other in given:
                given.setdefault(OTHER_NAMES[other], given.pop(other))
        # Other tools keep notes of their own in a file of this name.
        fields = self._input_type.model_fields.keys() - _CALLERS_OWN
        if ignored := sorted(given.keys() - fields):
            log.warning("%s.json cannot give a default for: %s.", name, ", ".join(ignored))
        defaults = {field: value for field, value in given.items() if field in fields}
        try:
            validate(self._defaults_type, {"prompt": "any"} | defaults)
        except InputError as error:
            raise ValueError(f"in {name}.json beside it, {str(error).rstrip('.')}") from None
        defaults = {**_not_chosen(named, defaults), **defaults}
        return _Inspection(defaults, all(is_thin(layer, header) for layer in layers))


def names_for(store: LoraStore, owner: str | None) -> list[str]:
    """The public names, and those under `private/OWNER/`."""
    return sorted(name for name in store.versions() if _may_use(name, owner))


def with_whole_names(request: Input, owner: str, own: Collection[str]) -> dict[str, JsonValue]:
    """A key asks for an adapter that it uploaded by its short name, which comes before the operator's."""

    def renamed(lora: JsonValue) -> JsonValue:
        if isinstance(lora, dict) and isinstance(name := lora.get("name"), str) and name in own:
            return lora | {"name": f"{_PRIVATE}{owner}/{name}"}
        return lora

    loras = request.get("loras")
    return {**request, "loras": [renamed(lora) for lora in loras] if isinstance(loras, list) else loras}


def refuse_others_loras(request: Input, owner: str) -> None:
    """Refuse a request that names another key's private LoRA, as if that LoRA did not exist."""
    for param, name, _ in _named(request):
        if not _may_use(name, owner):
            raise _unknown(param, name, None)


def unusable(param: str, name: str, reason: Exception) -> InputError:
    return InputError(f"The LoRA {name} cannot be used: {reason}.", param=param, code="invalid_lora")


def _defaults_from_name(name: str) -> Input:
    """A Lightning LoRA has its steps in its name. It was distilled at a fixed shift, to need no guidance."""
    match = _LIGHTNING.search(PurePosixPath(name).name)
    if not match:
        return {}
    return {"num_inference_steps": int(match[1]), "shift": 3.0, "true_cfg_scale": 1.0}


def _may_use(name: str, owner: str | None) -> bool:
    if not name.startswith(_PRIVATE) or name.count("/") == 1:
        return True
    return owner is not None and name.startswith(f"{_PRIVATE}{owner}/")


def _named(request: Input) -> Iterator[tuple[str, str, JsonValue]]:
    """Each LoRA's place, name and scale. One that is malformed is left for validation to describe."""
    loras = request.get("loras")
    for index, lora in enumerate(loras if isinstance(loras, list) else []):
        if isinstance(lora, dict) and isinstance(name := lora.get("name"), str):
            yield f"input.loras[{index}].name", name, lora.get("scale")


def _unknown(param: str, name: str, offered: list[str] | None) -> InputError:
    message = f"{param} is {shown(name)}, but there is no such LoRA."
    if offered:
        message += f" There is {', '.join(difflib.get_close_matches(name, offered, n=10, cutoff=0))}."
    elif offered is not None:
        message += " The operator offers none with --loras. GET /v1/loras lists those that you have uploaded."
    return InputError(message, param=param, code="unknown_lora")


def _not_chosen(defaults: Input, request: Input) -> Input:
    """Keep those of a LoRA's defaults that the request has not decided for itself."""
    chosen = {field for field, value in request.items() if value is not None}
    sigmas = defaults.get("sigmas")
    # Asking for as many steps as the LoRA's own schedule has is no reason to leave that schedule.
    keeps_schedule = isinstance(sigmas, list) and _number(request.get("num_inference_steps")) == len(sigmas)
    for group in _GROUPS:
        deciding = chosen - {"steps_computed"}
        if keeps_schedule:
            deciding -= {"num_inference_steps"}
        if deciding.intersection(group):
            chosen.update(group)
    # A job can skip steps in only one way.
    if request.get("steps_computed") is not None or _number(request.get("step_cache")):
        chosen.update(("steps_computed", "step_cache"))
    return {field: value for field, value in defaults.items() if field not in chosen}


def _number(value: JsonValue) -> float | None:
    """Read a number that has not been validated yet. A multipart form sends each one as text."""
    try:
        return float(str(value))
    except ValueError:
        return None
