"""Checks JSON against a declaration, and says what is wrong in words that a caller can act on."""

import difflib
import json
from collections.abc import Collection, Sequence
from functools import reduce
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from inkmill.pipeline.errors import InputError

Declared = TypeVar("Declared", bound=BaseModel)
_SHOWN_CHARACTERS = 60

# What Replicate, fal, OpenAI, vLLM-Omni and the models' makers call our fields.
OTHER_NAMES = {
    "num_outputs": "n",
    "num_images": "n",
    "image_size": "size",
    "image": "images",
    "image_input": "images",
    "image_url": "images",
    "image_urls": "images",
    "input_image": "images",
    "input_images": "images",
    "mask_url": "mask",
    "mask_image_url": "mask",
    "guidance": "true_cfg_scale",
    "guidance_scale": "true_cfg_scale",
    "output_compression": "output_quality",
    "prompt_strength": "strength",
    "steps": "num_inference_steps",
    "text": "prompt",
    "speaker": "voice",
    "instruct": "instructions",
    "style_instruction": "instructions",
    "reference_audio": "ref_audio",
    "reference_text": "ref_text",
    "num_outputs_per_prompt": "n",
    "mask_image": "mask",
}


def validate(declaration: type[Declared], value: object, *, under: str = "") -> Declared:
    """Parse `value`, which stands at the path `under` in the request. Raises InputError."""
    try:
        return declaration.model_validate(value)
    except ValidationError as failure:
        # A misspelt field also shows as a missing one, and the misspelling is the better hint.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise _explain(error, declaration, under) from None


def shown(value: object) -> str:
    """A value as a message may quote it: as JSON, and short."""
    if isinstance(value, list | dict):
        return f"{'a list' if isinstance(value, list) else 'an object'} of {len(value)}"
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        return f'{shown(value[:_SHOWN_CHARACTERS])[:-1]}..." ({len(value):,} characters)'
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()[: 8 * _SHOWN_CHARACTERS]


def within(path: str, part: str | int) -> str:
    """The path of an object's member or a list's item, as an error's `param` gives it."""
    step = f"[{part}]" if isinstance(part, int) else f".{shown(part[:_SHOWN_CHARACTERS])[1:-1]}"
    return (path + step).removeprefix(".")


def likely_fields(name: str, fields: Collection[str]) -> list[str]:
    """The fields that an unknown `name` may stand for, the likeliest first."""
    likely = [field for field in fields if field == OTHER_NAMES.get(name)]
    likely += difflib.get_close_matches(name, fields, n=1, cutoff=0.75)
    return likely + [field for field in fields if name in field.split("_")]


def _explain(error: ErrorDetails, declaration: type[BaseModel], under: str) -> InputError:
    param = reduce(within, error["loc"], under)
    if error["type"] == "missing":
        return InputError(f"{param} is required.", param=param, code="missing_field")
    if error["type"] == "extra_forbidden":
        hint = _nearest(str(error["loc"][-1])[:_SHOWN_CHARACTERS], _fields_at(declaration, error["loc"][:-1]))
        return InputError(f"{param} is not a known field. {hint}", param=param, code="unknown_field")
    rule = "should be an object" if error["type"] == "model_type" else error["msg"]
    for subject in ("Value error, ", "Input ", "String ", "List "):
        rule = rule.removeprefix(subject)
    rule = rule.partition(" after validation")[0].partition(", unable to ")[0]
    return InputError(f"{param or 'The body'} is {shown(error['input'])}, but {rule}.", param=param or None)


def _fields_at(declaration: type[BaseModel], path: Sequence[int | str]) -> list[str]:
    """The fields of the object that `path` leads to, through any lists and optional values."""
    for part in path:
        field = declaration.model_fields.get(str(part))  # none for an index, or for a mapping's key
        kinds = [field.annotation] if field else []
        while kinds:
            if isinstance(kind := kinds.pop(), type) and issubclass(kind, BaseModel):
                declaration = kind
            kinds += get_args(kind)
    return list(declaration.model_fields)


def _nearest(name: str, fields: Sequence[str]) -> str:
    name = name.lower()
    close = likely_fields(name, fields) + difflib.get_close_matches(name, fields, n=1, cutoff=0.5)
    return (f"Did you mean {close[0]}? " if close else "") + f"The fields are {', '.join(fields)}."
