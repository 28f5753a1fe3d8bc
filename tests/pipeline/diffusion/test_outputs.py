"""`exact_size`, `output_quality`, and what a file says of how it was made."""

import numpy as np
import pytest

from harness.full_size import picture
from harness.small_checkpoint import pixels
from inkmill.pipeline.family import Attachment
from tests.pipeline.diffusion.test_masks import mask


def test_an_exact_size_is_the_middle_of_the_next_larger_grid(bench):
    exact, larger = bench.draw(size="70x100", exact_size=True), bench.draw(size="96x128")
    assert np.array_equal(pixels(exact), pixels(larger)[14:114, 13:83])
    plan = bench.model.plan({"prompt": "", "size": "1080x1080", "exact_size": True}, [])
    assert (plan.input["width"], plan.warnings, plan.needs) == (1080, [], {"exact_size"})


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
def test_a_lower_quality_makes_a_smaller_file_and_the_default_is_95(bench, output_format):
    low, high, usual = (
        bench.draw(output_format=output_format, output_quality=each) for each in (20, 95, None)
    )
    assert len(low) < 0.7 * len(high)
    assert high == usual


def test_output_fields_that_have_no_effect_are_warned_of(bench):
    request = {"prompt": "", "images": ["file"], "output_quality": 50, "exact_size": True}
    warnings = bench.model.plan(request, [Attachment(picture(0, 64, 64), "file")]).warnings
    assert [warning.split()[0] for warning in warnings] == ["input.output_quality", "input.exact_size"]


def test_only_a_masked_edit_is_marked_as_a_composite(bench):
    files = [picture(0, 64, 64)]
    assert b"/compositeWithTrainedAlgorithmicMedia<" in bench.draw(files, mask=mask((64, 64), (0, 0, 20, 20)))
    assert b"/trainedAlgorithmicMedia<" in bench.draw(files)


def test_a_job_that_uses_no_new_field_is_stored_as_the_first_release_stored_it(bench):
    plan = bench.model.plan({"prompt": "", "seed": -1, "terminal_shift": True}, [])
    added = {"sigmas", "terminal_shift", "steps_computed", "exact_size", "output_quality", "mask_mode"}
    assert (added & plan.input.keys(), plan.needs) == (set(), set())
    assert plan.input["seed"] >= 0
    assert bench.model.capabilities(forwarding=False) == added
