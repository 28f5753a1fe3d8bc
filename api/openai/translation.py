"""Translates OpenAI's and vLLM-Omni's fields into a job's, following the model's declaration."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import BaseModel, JsonValue

from inkmill.api.http.bodies import parse_json
from inkmill.api.openai.forms import Body, Fields
from inkmill.api.openai.unknown_fields import check_unknown
from inkmill.api.submit.request import JobRequest
from inkmill.infra.errors import BadRequest
from inkmill.infra.text import Undecodable, read_text
from inkmill.pipeline.validation import OTHER_NAMES, shown, validate

Own = TypeVar("Own", bound=BaseModel)

_AROUND_INPUT = JobRequest.model_fields.keys() - {"model", "input"}
REFERENCES = ("image", "images", "url", "reference_image")
# Other servers' names for our fields. One is translated unless the model declares that very name.
_OTHER_NAMES = {theirs: ours for theirs, ours in OTHER_NAMES.items() if ours != "images"}
_NO_MORE_NAMES: Mapping[str, str] = {}
_AUTO_MEANS_DEFAULT = ("size", "background", "quality", "moderation", "style")
_END_USER = ("user", "safety_identifier")
_MAX_NESTED_VALUES = 10_000


@dataclass(frozen=True)
class Translation:
    """A request in another API's format, rewritten as one of our jobs."""

    job: Fields  # the body of POST /v1/jobs
    uploads: dict[str, bytes]
    warnings: list[str]
    spelt: dict[str, str]  # the caller's name for each field that has another in the job
    note: str = ""  # what a refusal should add about the model

    @property
    def input(self) -> Fields:
        return cast(Fields, self.job["input"])


@dataclass(frozen=True)
class Served:
    """A model, as its declaration describes it."""

    name: str
    declaration: type[BaseModel]
    note: str = ""  # If the caller did not choose it, a refusal adds this to say which model it is about.

    @property
    def usable(self) -> set[str]:
        fields = _properties(self.declaration).items()
        return {
            name for name, field in fields if not field.get("x-unavailable") and field.get("maxItems") != 0
        }

    @property
    def makes(self) -> list[str]:
        """The values of its `output` field, the default first. A model with no such field makes images."""
        field = _properties(self.declaration).get("output", {"default": "image"})
        others = field.get("enum", []) if "output" in self.usable else []
        return list(dict.fromkeys(filter(None, [field.get("default"), field.get("const"), *others])))

    def choices(self, name: str) -> list[JsonValue]:
        return list(_properties(self.declaration).get(name, {}).get("enum", []))


def take(declaration: type[Own], fields: Fields) -> Own:
    """Remove and check the fields that are the route's own. The rest are the model's."""
    own = {name: fields.pop(name) for name in declaration.model_fields if name in fields}
    return validate(declaration, own)


def flatten(body: Body) -> Fields:
    """Merge `extra_body` into the fields, and drop nulls. vLLM-Omni's examples send it as a real field."""
    fields = dict(body.fields)
    nested = _parsed(fields.pop("extra_body", None), "extra_body") or {}
    if not isinstance(nested, dict):
        raise BadRequest(f"extra_body is {shown(nested)}, but should be an object.", param="extra_body")
    return {name: value for part in (nested, fields) for name, value in part.items() if value is not None}


def translate(
    model: Served,
    kind: str,
    fields: Fields,
    body: Body,
    more_names: Mapping[str, str] = _NO_MORE_NAMES,
    *,
    needs_image: bool = False,
) -> Translation:
    """Build the job that makes `kind`. `fields` are those that the route has not used itself."""
    fields, declared, warnings, spelt = dict(fields), model.declaration.model_fields, [], {}
    if "output" in declared and fields.setdefault("output", kind) != kind:
        message = f'output is {shown(fields["output"])}, but this request is answered with "{kind}".'
        raise BadRequest(message, param="output")
    if references := take_pictures(fields):
        is_variation = fields.keys() & {"strength", "prompt_strength"} and "init_image" not in fields
        can_vary = "init_image" in declared
        fields |= start_from_first(model, references) if is_variation and can_vary else {"images": references}
    elif needs_image:
        message = "image is required: a file, or images: [{image_url}] with a data URL or an http(s) URL."
        raise BadRequest(message, param="image", code="missing_field")
    for theirs, ours in {**_OTHER_NAMES, **more_names}.items():
        if theirs in declared or ours not in declared:
            continue
        if ours not in fields and (theirs in fields or theirs in more_names):
            spelt[ours] = theirs
        value = fields.pop(theirs, None)
        if value is None or fields.setdefault(ours, value) == value:
            continue
        if theirs != "guidance_scale":  # vLLM-Omni's examples send both, and diffusers ignores this one.
            raise BadRequest(f"{theirs} and {ours} are one field, but differ. Give one.", param=theirs)
        warnings.append(f"{theirs} was ignored, because {ours} was given too.")
    for each in _AUTO_MEANS_DEFAULT:
        if fields.get(each) in ("auto", ""):
            del fields[each]

    files, structures = _kinds(model.declaration)
    for each in fields.keys() & (structures | {"metadata"}) - files if body.is_form else ():
        fields[each] = _parsed(fields[each], each)
    for each in fields.keys() & files - structures:
        links = _links(fields[each], each)
        fields[each] = links[0] if len(links) == 1 else list(links)
    for each in fields.keys() & declared.keys() - files:
        if isinstance(value := fields[each], str) and value in body.uploads:
            fields[each] = _text(body.uploads[value], each)

    job: Fields = {"model": model.name, **{each: fields.pop(each) for each in _AROUND_INPUT & fields.keys()}}
    who = {each: fields.pop(each) for each in _END_USER if each in fields}
    if who and isinstance(metadata := job.get("metadata", {}), dict):
        job["metadata"] = who | metadata
    job["input"] = {each: value for each, value in fields.items() if each in declared}
    warnings += check_unknown(fields, declared, kind)
    return Translation(job, body.uploads, warnings, spelt, model.note)


def start_from_first(model: Served, pictures: list[JsonValue]) -> Fields:
    """The fields of a variation. A model that only edits needs the picture as its reference too."""
    references = model.declaration.model_fields.get("images")
    if len(pictures) > 1 or (references and references.is_required()):
        return {"init_image": pictures[0], "images": pictures}
    return {"init_image": pictures[0]}


def take_pictures(fields: Fields) -> list[JsonValue]:
    return [link for each in REFERENCES for link in _links(fields.pop(each, []), each)]


def _links(value: JsonValue, param: str) -> list[str]:
    """Read a link, `{image_url: link}`, `{image_url: {url: link}}`, `{file_id: ID}`, or a list of them."""
    value = _parsed(value, param)
    links = []
    for index, item in enumerate(value if isinstance(value, list) else [value]):
        link = item
        while isinstance(link, dict):
            upload = link.get("file_id")
            link = f"file:{upload}" if upload else link.get("image_url", link.get("url"))
        if not isinstance(link, str):
            place = f"{param}[{index}]" if isinstance(value, list) else param
            message = f"{place} is {shown(item)}. Send a file, an image_url or a file_id."
            raise BadRequest(message, param=place)
        links.append(link)
    return links


def _parsed(value: JsonValue, param: str) -> JsonValue:
    """Parse a value that looks like JSON, which is how a form carries a list or an object."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    with suppress(BadRequest):
        return parse_json(value.encode(), _MAX_NESTED_VALUES)
    raise BadRequest(f"{param} is {shown(value)}, which is not valid JSON.", param=param)


def _text(data: bytes, param: str) -> str:
    try:
        return read_text(data, param)
    except Undecodable as fault:
        raise BadRequest(f"{fault} Send it as UTF-8.", param=param) from None


@cache
def _properties(declaration: type[BaseModel]) -> dict[str, Any]:
    return dict(declaration.model_json_schema()["properties"])


@cache
def _kinds(declaration: type[BaseModel]) -> tuple[set[str], set[str]]:
    """The names of the fields that hold files, and of those that hold lists or objects."""
    files, structures = set(), set()
    for name, schema in _properties(declaration).items():
        for option in (schema, *schema.get("anyOf", ())):
            if "contentMediaType" in option or "contentMediaType" in option.get("items", {}):
                files.add(name)
            if option.get("type") in ("array", "object") or "$ref" in option:
                structures.add(name)
    return files, structures
