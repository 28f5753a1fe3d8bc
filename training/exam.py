"""Questions made only of held-out combinations, and the marks for the pictures that answer them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

import numpy as np
from PIL import Image

from training import wording
from training.render import pictures
from training.scorer import clear_of, premultiplied, read
from training.world import HELD_OUT, PLACES, Scene, random_figure

# Outside the figure, an edit may move the average pixel, and transparency leave alpha, by this much of 255.
TOLERANCE = 3


@dataclass(frozen=True)
class Question:
    """A prompt, and the scene that the picture for it should show."""

    prompt: str
    answer: Scene
    source: Scene | None = None  # The picture to edit.


def drawings(count: int, seed: int = 0) -> list[Question]:
    random = Random(seed)
    questions = []
    for scene in _held_out_scenes(random, count):
        size = random.random() < 0.5 or scene.figures[0].size == "small"
        figure = wording.name_figure(random, scene.figures[0], size=size, colour=True, place=True)
        questions.append(
            Question(wording.punctuate(random, wording.name_scene(random, figure, scene.background)), scene)
        )
    return questions


def edits(count: int, seed: int = 0) -> dict[str, list[Question]]:
    """`count` questions of each kind, each on a held-out picture."""
    random = Random(seed)
    scenes = [
        scene
        for scene in _held_out_scenes(random, len(HELD_OUT))
        if not {scene.background, scene.figures[0].colour} & {"blue", "transparent"}
    ][:count]
    return {
        "recolour": [
            Question(
                "make it blue", replace(scene, figures=(replace(scene.figures[0], colour="blue"),)), scene
            )
            for scene in scenes
        ],
        "move": [_move(random, scene) for scene in scenes],
        "remove the background": [
            Question("remove the background", replace(scene, background="transparent"), scene)
            for scene in scenes
        ],
    }


def reference(question: Question, width: int, height: int) -> list[Image.Image]:
    return pictures([question.source], width, height) if question.source else []


def mark(question: Question, picture: Image.Image) -> dict[str, bool]:
    reading, (figure,) = read(picture), question.answer.figures
    marks = {
        "shape": reading.shape == figure.shape,
        "colour": reading.colour == figure.colour,
        "position": reading.place == figure.place,
        "background": reading.background == question.answer.background,
    }
    pixels = premultiplied(picture) * 255
    outside = clear_of(figure, *picture.size)
    if question.answer.background == "transparent":
        marks["alpha near 0"] = bool(pixels[outside, 3].mean() < TOLERANCE)
    elif question.source:
        expected = premultiplied(pictures([question.answer], *picture.size)[0]) * 255
        marks["rest unchanged"] = bool(np.abs(pixels - expected)[outside, :3].mean() < TOLERANCE)
    return marks


def _held_out_scenes(random: Random, count: int) -> Iterator[Scene]:
    for shape, colour, place, background in random.sample(sorted(HELD_OUT), count):
        yield Scene((replace(random_figure(random, place), shape=shape, colour=colour),), background)


def _move(random: Random, scene: Scene) -> Question:
    (figure,) = scene.figures
    place = random.choice([place for place in PLACES if place != figure.place])
    moved = replace(figure, x=PLACES[place][0], y=PLACES[place][1])
    return Question(f"move it to the {place}", replace(scene, figures=(moved,)), scene)
