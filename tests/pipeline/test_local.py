"""`inkmill.pipeline.load`, as a notebook uses it."""

import subprocess
import sys

import pytest

from inkmill import pipeline
from inkmill.pipeline.errors import InputError, SetupError

NOTEBOOK = """
import sys
import inkmill.pipeline

(image,) = inkmill.pipeline.load("sandbox", device="cpu").generate("a large red circle on a white background")
imported = {"redis", "transformers", "torch._dynamo"} & set(sys.modules)
print(*image.size, *image.getpixel((64, 64))[:2], *imported)
"""


def test_two_lines_draw_a_picture_with_no_redis_and_no_slow_imports():
    width, height, red, green, *imported = subprocess.check_output([sys.executable, "-c", NOTEBOOK]).split()
    assert (int(width), int(height), imported) == (128, 128, [])
    assert int(red) > int(green) + 100


def test_a_reference_may_be_an_image_a_path_or_bytes(sandbox, tmp_path):
    generate = sandbox.pipeline.generate
    first, second = generate("a red circle", n=2, seed=4, num_inference_steps=2)
    assert (first.info["seed"], second.info["seed"]) == (4, 5)
    first.save(path := tmp_path / "first.png")
    edits = (
        generate("make it blue", images=[file], seed=1, num_inference_steps=2)
        for file in (first, path, path.read_bytes())
    )
    assert len({image.tobytes() for (image,) in edits}) == 1


def test_a_text_answer_is_a_string(bench):
    (answer,) = bench.pipeline.generate("a kite?", output="text", max_tokens=4)
    assert isinstance(answer, str)


def test_mistakes_are_named_and_changes_are_warned_of(sandbox):
    with pytest.raises(SetupError, match=r"presicion is not an option\. The options are .*precision"):
        pipeline.load("sandbox", presicion="int8")
    with pytest.raises(SetupError, match="runs on another server"):
        pipeline.load("any", family="openai-image")
    with pytest.raises(InputError, match="Did you mean num_inference_steps"):
        sandbox.pipeline.generate("a", steps=3)
    with pytest.raises(InputError, match=r"input\.images\[0\] cannot be read"):
        sandbox.pipeline.generate("a", images=["no such file.png"])
    with pytest.warns(UserWarning, match="input.width 70 was floored"):
        sandbox.pipeline.generate("a", width=70, exact_size=False, num_inference_steps=1)
