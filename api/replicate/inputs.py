"""From the input of a model on Replicate or fal to a job's."""

import re

from pydantic import JsonValue

from inkmill.api.openai.forms import Body, Fields
from inkmill.api.openai.translation import Served, Translation, start_from_first, translate
from inkmill.api.replicate.routing import PREFIX
from inkmill.pipeline.validation import OTHER_NAMES

# fal's names for sizes.
_SIZES = {
    "square_hd": "1024x1024",
    "square": "512x512",
    "portrait_4_3": "768x1024",
    "portrait_16_9": "576x1024",
    "landscape_4_3": "1024x768",
    "landscape_16_9": "1024x576",
}
# Values that leave the choice to the model, as leaving the field out does here.
_DEFAULTS = {
    "aspect_ratio": ("match_input_image", "custom"),
    "image_size": ("auto", "optimize_for_quality", "optimize_for_speed"),
    "negative_prompt": ("",),
}
# Links of our own. They are read from the store, since the API may be unable to fetch its own address.
_FILE_URL = re.compile(rf"https?://\S{{1,300}}{PREFIX}/files/(file_\w+)")
_OUTPUT_URL = re.compile(rf"https?://\S{{1,300}}{PREFIX}/predictions/(job_\w+)/output/([0-9]+)\.\S+")
_PICTURES = [theirs for theirs, ours in OTHER_NAMES.items() if ours == "images"]


def translate_input(model: Served, given: Fields) -> Translation:
    """Replicate drops an unknown field. Here only a harmless one is dropped, and any other is refused."""
    declared = model.declaration.model_fields
    fields = {
        name: _with_references(value)
        for name, value in given.items()
        if value is not None and value not in _DEFAULTS.get(name, ())
    }
    if "image_size" in fields and "image_size" not in declared:
        fields |= _size(fields.pop("image_size"))
    pictures: list[JsonValue] = []
    for name in ("images", *_PICTURES):
        if name in fields and "images" in declared:
            value = fields.pop(name)
            pictures += value if isinstance(value, list) else [value]
    if pictures and "images" not in model.usable and "init_image" in declared and "init_image" not in fields:
        fields |= start_from_first(model, pictures)
    elif pictures:
        fields["images"] = pictures
    kind = next((kind for kind in model.makes if kind == fields.get("output")), model.makes[0])
    return translate(model, kind, fields, Body(fields))


def _with_references(value: JsonValue) -> JsonValue:
    if isinstance(value, list):
        return [_with_references(item) for item in value]
    if isinstance(value, str) and (file := _FILE_URL.fullmatch(value)):
        return f"file:{file[1]}"
    if isinstance(value, str) and (output := _OUTPUT_URL.fullmatch(value)):
        return f"job:{output[1]}/{output[2]}"
    return value


def _size(value: JsonValue) -> Fields:
    if isinstance(value, dict):
        return {side: value.get(side) for side in ("width", "height")}
    return {"size": _SIZES.get(str(value), value)}
