"""New fields must not change what a command or a sheet means that was written before them."""

import pytest

from inkmill.cli.batch.columns import probably_meant, recognise
from inkmill.cli.model_flags import FULL_NAME_ONLY, nickname
from inkmill.client.schema import read_fields

OLDER = ("prompt", "size", "mask", "num_inference_steps", "output_format", "x_vector_only_mode")
FIELDS = read_fields({"properties": {name: {} for name in (*OLDER, *FULL_NAME_ONLY)}})


def test_the_picture_model_has_exactly_its_released_short_flags(service):
    fields = read_fields(service.http.get("/v1/models").json()["data"][0]["input_schema"])
    assert {nickname(field, fields): name for name, field in fields.items() if nickname(field, fields)} == {
        "image": "images",
        "ratio": "aspect_ratio",
        "steps": "num_inference_steps",
        "scale": "true_cfg_scale",
        "format": "output_format",
        "lora": "loras",
        "tokens": "max_tokens",
        "cache": "step_cache",
    }


def test_a_new_field_takes_no_short_name_from_an_older_one():
    assert nickname(FIELDS["x_vector_only_mode"], FIELDS) == "mode"
    assert recognise("Mode", FIELDS) == "x_vector_only_mode"


@pytest.mark.parametrize(
    "heading", ["quality", "Exact size", "shift", "temperature", "top", "group", "destination"]
)
def test_a_sheets_own_column_stays_its_own(heading):
    assert (recognise(heading, FIELDS), probably_meant(heading, FIELDS)) == (None, None)


def test_a_new_field_is_known_by_its_exact_name():
    assert recognise("output_quality", FIELDS) == "output_quality"
