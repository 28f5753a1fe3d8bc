"""A calibration holds only for the weights and the LoRAs that it was made with."""

import hashlib
import json

import pytest

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.request.calibration_store import Calibration, Calibrations
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.lora.store import LinkedFolder, StoredLoras

STEPS = {3: [0, 1, 5]}
REQUEST = Request(prompt="kite", loras=[{"name": "ink"}])
FILES = ["model/transformer/model.safetensors", "loras/ink.safetensors", "single"]


class Store(dict):
    def put(self, key, data, content_type):
        self[key] = data


@pytest.fixture
def process(tmp_path):
    """Gives the calibrations as a newly started process sees them."""
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("first")
    store = Store()
    loras = LinkedFolder(tmp_path / "loras")
    return lambda **options: Calibrations(store, StoredLoras(loras), EngineOptions(**options))


@pytest.mark.parametrize("name", FILES)
def test_it_lapses_while_a_file_has_other_contents(process, tmp_path, name):
    checkpoint, single = Checkpoint("model", tmp_path / "model"), str(tmp_path / "single")
    process(transformer=single).save(checkpoint, REQUEST, Calibration(steps=STEPS))
    for content, steps in (("second", {}), ("first", STEPS)):
        (tmp_path / name).write_text(content)
        assert process(transformer=single).steps(checkpoint, REQUEST) == steps


def test_it_lapses_at_another_revision_or_shift(process, tmp_path):
    first, second = (Checkpoint("maker/model", tmp_path, commit) for commit in "ab")
    process().save(first, REQUEST, Calibration(steps=STEPS))
    assert process().steps(first, REQUEST) == STEPS
    assert process().steps(second, REQUEST) == {}
    assert process().steps(first, REQUEST.model_copy(update={"shift": 3})) == {}


def test_an_api_without_the_weights_goes_by_those_that_a_worker_loaded(process, tmp_path):
    checkpoint, unseen = Checkpoint("model", tmp_path / "model"), Checkpoint("model", tmp_path / "nowhere")
    tuned = process(transformer=str(tmp_path / "single"))
    tuned.save(checkpoint, REQUEST, Calibration(steps=STEPS))
    assert process().steps(unseen, REQUEST) == {}
    for worker, steps in ((tuned, STEPS), (process(), {})):
        worker.note_loaded(checkpoint)
        assert process().steps(unseen, REQUEST) == steps


def test_one_that_an_earlier_release_stored_still_opens(tmp_path):
    kind = {"model": "m", "schedule": [40, None, True], "guided": False, "edit": False, "loras": []}
    key = f"calibrations/{hashlib.sha256(json.dumps(kind).encode()).hexdigest()[:32]}.json"
    calibrations = Calibrations(Store({key: b'{"format":1,"steps":{"3":[0,1,5]}}'}), None, EngineOptions())
    assert calibrations.steps(Checkpoint("m", tmp_path), Request(prompt="kite")) == STEPS
