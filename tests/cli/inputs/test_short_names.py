"""New fields must not change what a command or a sheet means that was written before them."""

import json
from types import SimpleNamespace

import pytest

from inkmill.cli.batch.columns import probably_meant, recognise
from inkmill.cli.inputs.flags import nickname
from inkmill.cli.inputs.later_fields import fields_of
from inkmill.cli.inputs.values import parse_value
from inkmill.client.schema import read_fields
from tests.cli.calls import inkmill

OLDER = ("prompt", "size", "mask", "num_inference_steps", "output_format", "x_vector_only_mode")
LATER = ("exact_size", "mask_mode", "output_quality", "temperature", "shift", "strength", "top_k", "sigmas")


def fields_in(schema, family="any"):
    return fields_of(SimpleNamespace(raw={"family": family}, input_schema=schema))


FIELDS = fields_in({"properties": {name: {} for name in (*OLDER, *LATER)}})


def test_the_picture_model_has_exactly_its_released_short_flags(service):
    fields = fields_in(service.http.get("/v1/models").json()["data"][0]["input_schema"])
    older = {nickname(field, fields): name for name, field in fields.items() if not field.exact_name_only}
    del older[None]
    assert older == {
        "image": "images",
        "ratio": "aspect_ratio",
        "steps": "num_inference_steps",
        "scale": "true_cfg_scale",
        "format": "output_format",
        "lora": "loras",
        "tokens": "max_tokens",
        "cache": "step_cache",
    }


def test_a_column_called_shift_is_the_sheets_own(service):
    fields = fields_in(service.http.get("/v1/models").json()["data"][0]["input_schema"])
    assert (recognise("shift", fields), probably_meant("Shift", fields)) == (None, None)
    assert recognise("input.shift", fields) == "shift"


def test_new_fields_are_flags_beside_the_old_short_ones(service, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,quality,size,steps,sigmas,exact_size\nred,good,70x70,6,few,yes\n")
    flags = ("--format", "jpg", "--output-quality", 50, "--steps-computed", "0,1,2,5", "--check")
    [row] = json.loads(inkmill(service, "batch", tmp_path / "a.csv", *flags).out)
    from_flags = {"output_format": "jpeg", "output_quality": 50, "steps_computed": [0, 1, 2, 5]}
    from_sheet = {"prompt": "red", "size": "70x70", "num_inference_steps": 6, "exact_size": True}
    assert row["input"] == from_flags | from_sheet


def test_a_new_field_takes_no_short_name_from_an_older_one():
    assert nickname(FIELDS["x_vector_only_mode"], FIELDS) == "mode"
    assert nickname(FIELDS["num_inference_steps"], FIELDS) == "steps"
    assert nickname(FIELDS["mask_mode"], FIELDS) is None
    assert recognise("Mode", FIELDS) == "x_vector_only_mode"


@pytest.mark.parametrize(
    "heading", ["quality", "Exact size", "shift", "strength", "temperature", "top", "group", "destination"]
)
def test_a_sheets_own_column_stays_its_own(heading):
    assert (recognise(heading, FIELDS), probably_meant(heading, FIELDS)) == (None, None)


def test_an_edit_sheets_background_column_stays_its_own():
    schema = {"properties": {"background": {}}}
    assert recognise("Background", fields_in(schema, "qwen-image-edit")) is None
    assert recognise("Background", fields_in(schema, "qwen-image")) == "background"


def test_a_new_field_is_known_by_its_exact_name():
    assert recognise("output_quality", FIELDS) == "output_quality"
    assert recognise("input.temperature", FIELDS) == "temperature"


@pytest.mark.parametrize(
    ("text", "value"), [("12", 12), ("0,1,2,5", [0, 1, 2, 5]), ("[3]", [3]), ("0; 2", [0, 2])]
)
def test_a_field_may_take_one_number_or_several(text, value):
    either = {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "integer"}}]}
    assert parse_value(read_fields({"properties": {"a": either}})["a"], text, None) == value
