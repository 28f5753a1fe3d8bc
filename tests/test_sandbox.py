"""The shipped miniature, through the running service. `python -m training.score` is the full exam."""

import json
from pathlib import Path

import numpy as np
import pytest

from training import checkpoint, exam
from training.render import pictures
from training.score import ask, sit
from training.scorer import Reading, read
from training.world import Figure, Scene

FOLDER = Path(__file__).parents[1] / "pipeline" / "sandbox"


def test_the_checkpoint_is_at_most_12_megabytes():
    assert sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file()) <= 12_000_000


def test_its_card_is_the_one_that_training_writes_and_the_service_shows(client):
    assert json.loads((FOLDER / "inkmill.json").read_text()) == checkpoint.CARD
    assert client.model().description == checkpoint.CARD["description"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"true_cfg_scale": 2}, {"size": "64x64"}, {"size": "256x256"}, {"size": "192x96"}],
    ids=str,
)
def test_it_draws_the_first_prompt_that_anyone_tries(client, fields):
    picture = ask(client, "a red circle on a white background", seed=1, **fields)
    assert read(picture) == Reading("white", "circle", "red", "centre")
    assert picture.getchannel("A").getextrema() == (255, 255)


@pytest.mark.parametrize(("paper", "questions"), {"draw": exam.drawings(12), **exam.edits(3)}.items())
def test_it_passes_a_sample_of_the_exam(client, paper, questions):
    marks = sit(client, questions, {})
    assert len(marks["shape"]) == len(questions)
    assert {name for name, right in marks.items() if sum(right) < 0.9 * len(right)} == set(), paper


def test_a_mask_as_the_second_reference_chooses_the_figure(client):
    pair = Scene(
        (Figure("circle", "red", 0.27, 0.5, 0.17), Figure("square", "green", 0.73, 0.5, 0.17)), "white"
    )
    mask = Scene((Figure("square", "white", 0.75, 0.5, 0.27),), "black")
    picture = ask(client, "make it blue", images=pictures([pair, mask], 128, 128), seed=1)
    assert [read(picture.crop((left, 0, left + 64, 128))).colour for left in (0, 64)] == ["red", "blue"]


def test_a_prompt_outside_its_world_still_gives_a_picture(client):
    picture = ask(client, "Ein Wasserschwein mit Zauberhut, 油絵 🎨", seed=1)
    assert np.asarray(picture)[..., :3].std(axis=(0, 1)).max() > 5
