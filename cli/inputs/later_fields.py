"""The input fields that must not take over a sheet's own column, or another field's short flag.

People had sheets with a column `shift` or `quality` before any model had such a field. Put each new field of
a built-in family here.
"""

from dataclasses import replace

from inkmill.client.records import Model
from inkmill.client.schema import Field, read_fields

_OF_ANY_FAMILY = {
    *("draw_size", "exact_size", "extend", "init_image", "mask_mode", "output_quality", "reference_seeds"),
    *("shift", "sigmas", "steps_computed", "strength", "terminal_shift"),
    *("repetition_penalty", "temperature", "timestamps", "top_k", "top_p"),
}
_OF_ONE_FAMILY = {
    "qwen-image-edit": {
        *("aspect_ratio", "background", "history", "loras", "mask", "max_tokens", "output", "resolution"),
        *("rewrite", "step_cache", "system_prompt"),
    },
}
LATER_IN_SOME_FAMILY = _OF_ANY_FAMILY.union(*_OF_ONE_FAMILY.values())


def fields_of(model: Model) -> dict[str, Field]:
    later = _OF_ANY_FAMILY | _OF_ONE_FAMILY.get(model.raw["family"], set())
    fields = read_fields(model.input_schema)
    return {name: replace(field, exact_name_only=name in later) for name, field in fields.items()}
