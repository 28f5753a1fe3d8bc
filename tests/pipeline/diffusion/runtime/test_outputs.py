"""`exact_size`, `output_quality`, and what a file says of how it was made."""

import numpy as np
import pytest

from harness.full_size import picture
from harness.small_checkpoint import pixels
from inkmill.pipeline.family import Attachment
from tests.pipeline.diffusion.runtime.test_masks import mask


def test_an_exact_size_is_the_middle_of_the_next_larger_grid(bench):
    exact, larger = bench.draw(size="70x100"), bench.draw(size="96x128")
    assert np.array_equal(pixels(exact), pixels(larger)[14:114, 13:83])


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
def test_a_lower_quality_makes_a_smaller_file_and_the_default_is_95(bench, output_format):
    low, high, usual = (
        bench.draw(output_format=output_format, output_quality=each) for each in (20, 95, None)
    )
    assert len(low) < 0.7 * len(high)
    assert high == usual


def test_output_fields_that_have_no_effect_are_warned_of(bench):
    request = {"prompt": "", "images": ["file"], "output_quality": 50}
    warnings = bench.model.plan(bench.model.parse(request), [Attachment(picture(0, 64, 64), "file")]).warnings
    assert [warning.split()[0] for warning in warnings] == ["input.output_quality"]


def test_only_a_masked_edit_is_marked_as_a_composite(bench):
    files = [picture(0, 64, 64)]
    assert b"/compositeWithTrainedAlgorithmicMedia<" in bench.draw(files, mask=mask((64, 64), (0, 0, 20, 20)))
    assert b"/trainedAlgorithmicMedia<" in bench.draw(files)
