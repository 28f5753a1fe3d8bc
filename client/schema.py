"""A model's input fields, read from the JSON Schema that the service publishes."""

from dataclasses import dataclass

from inkmill.client.records import Json


@dataclass(frozen=True)
class Field:
    """One input field of a model. For a list, `type`, `is_file` and `choices` describe its items."""

    name: str
    type: str
    is_list: bool
    is_file: bool
    required: bool
    description: str
    default: object
    choices: tuple[object, ...]
    maximum: float | None
    available: bool  # false where this checkpoint or this operator would refuse it
    parts: tuple["Field", ...]  # of an object
    exact_name_only: bool = False  # A command sets it where a like name may mean something else.
    takes_numbers: bool = False  # a list of them, perhaps as the other choice to a single one


def read_fields(schema: Json) -> dict[str, Field]:
    return _read(schema, schema, nested=False)


def _read(node: Json, schema: Json, *, nested: bool) -> dict[str, Field]:
    found = {}
    for name, declared in node.get("properties", {}).items():
        outer = _resolve(declared, schema)
        is_list = outer.get("type") == "array"
        item = _resolve(outer.get("items", {}), schema) if is_list else outer
        found[name] = Field(
            name=name,
            type=item.get("type", "string"),
            is_list=is_list,
            is_file="contentMediaType" in item or "contentMediaType" in outer,
            required=name in node.get("required", ()),
            description=outer.get("description", ""),
            default=outer.get("default"),
            choices=(item["const"],) if "const" in item else tuple(item.get("enum", ())),
            maximum=item.get("maximum"),
            available=not outer.get("x-unavailable"),
            parts=() if nested else tuple(_read(item, schema, nested=True).values()),
            takes_numbers=_takes_numbers(outer),
        )
    return found


def _takes_numbers(node: Json) -> bool:
    options = (node, *node.get("anyOf", ()))
    return any(option.get("items", {}).get("type") in ("integer", "number") for option in options)


def _resolve(node: Json, schema: Json) -> Json:
    """Follow `$ref`, and drop the null alternative of an optional field."""
    if "$ref" in node:
        return _resolve(schema["$defs"][node["$ref"].rpartition("/")[2]], schema) | node
    options = [option for option in node.get("anyOf", ()) if option.get("type") != "null"]
    return _resolve(options[0], schema) | node if options else node
