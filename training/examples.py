"""The data generator: prompts, with the references they come with and the scene that answers them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from training import wording
from training.world import BACKGROUNDS, COLOURS, PLACES, Figure, Scene, random_figure

# How the second of two figures stands to the first: the words, and the two places.
RELATIONS = (
    ("and", "left", "right"),
    ("and", "left", "right"),
    ("next to", "left", "right"),
    ("above", "top", "bottom"),
    ("below", "bottom", "top"),
)
DROPPED_CAPTIONS = 0.1


@dataclass(frozen=True)
class Example:
    """One training example: a prompt, its references and the scene to draw."""

    prompt: str
    target: Scene
    references: tuple[Scene, ...] = ()  # None, the picture to edit, or that and a mask.


def training_example(random: Random, references: int) -> Example:
    """An example with this many references. No held-out combination is in its target or its source."""
    example = well_worded_example(random, references)
    chance = random.random()
    if chance < DROPPED_CAPTIONS:
        return replace(example, prompt=" ")  # What the pipeline makes of an empty prompt.
    if chance < DROPPED_CAPTIONS + 0.01:
        return replace(
            example, prompt=" ".join(wording.nonsense(random) for _ in range(random.randint(1, 6)))
        )
    if chance < DROPPED_CAPTIONS + 0.09:
        return replace(example, prompt=wording.with_nonsense(random, example.prompt))
    if chance < DROPPED_CAPTIONS + 0.25:
        return replace(example, prompt=random.choice((str.title, str.upper))(example.prompt))
    return example


def well_worded_example(random: Random, references: int) -> Example:
    kind = random.choices(list(KINDS[references]), list(KINDS[references].values()))[0]
    while True:
        example = kind(random)
        if all(scene.legible and not scene.held_out for scene in (example.target, *example.references[:1])):
            return replace(example, prompt=wording.punctuate(random, example.prompt))


def _one_figure(random: Random) -> Example:
    place = random.random() < 0.8
    figure = random_figure(random, None if place else "centre")
    return _described(random, (figure,), _name(random, figure, place=place))


def _two_figures(random: Random) -> Example:
    placed = random.random() < 0.6
    joint, *places = ("and", None, None) if placed else random.choice(RELATIONS)
    figures = tuple(random_figure(random, place) for place in places)
    return _described(random, figures, f" {joint} ".join(_name(random, f, place=placed) for f in figures))


def _name(random: Random, figure: Figure, *, place: bool) -> str:
    # A figure is small only when the prompt says so.
    size = figure.size == "small" or random.random() < 0.45
    return wording.name_figure(random, figure, size=size, colour=random.random() < 0.96, place=place)


def _described(random: Random, figures: tuple[Figure, ...], names: str) -> Example:
    if random.random() < 0.1:
        background = "grey" if any(figure.colour == "white" for figure in figures) else "white"
        return Example(wording.name_scene(random, names, None), Scene(figures, background))
    background = random.choice([*BACKGROUNDS, "white", "transparent"])
    return Example(wording.name_scene(random, names, background), Scene(figures, background))


def _tint(random: Random) -> tuple[float, float, float]:
    spread = random.choice((0, 0.13))
    return random.uniform(-spread, spread), random.uniform(-spread, spread), random.uniform(-spread, spread)


def _source(random: Random, count: int) -> Scene:
    """A picture to edit. It strays from the named places and colours, as one drawn elsewhere would."""
    figures = []
    for _ in range(count):
        figure = random_figure(random)
        if random.random() < 0.5:
            radius = random.uniform(0.11, 0.36 if count == 1 else 0.24)
            x, y = (random.uniform(radius, 1 - radius) for _ in range(2))
            figure = replace(figure, x=x, y=y, radius=radius)
        figures.append(replace(figure, tint=_tint(random)))
    return Scene(tuple(figures), random.choice([*BACKGROUNDS, "white"]), _tint(random))


def _refer(random: Random, source: Scene) -> str:
    """Words that pick out the first figure."""
    figure, *others = source.figures
    shape = wording.say(random, figure.shape)
    if not others:
        return random.choice(("it", "it", "it", "the shape", f"the {shape}", f"the {figure.colour} {shape}"))
    ambiguous = others[0].shape == figure.shape
    return f"the {figure.colour} {shape}" if ambiguous or random.random() < 0.4 else f"the {shape}"


def _recoloured(source: Scene, colour: str, count: int) -> Scene:
    changed = (replace(figure, colour=colour, tint=(0, 0, 0)) for figure in source.figures[:count])
    return replace(source, figures=(*changed, *source.figures[count:]))


def _recolour(random: Random) -> Example:
    source, colour = _source(random, random.choice((1, 1, 2))), random.choice(list(COLOURS))
    it, count = (random.choice(("it", "them")), 2) if random.random() < 0.15 else (_refer(random, source), 1)
    prompt = random.choice(wording.RECOLOUR).format(it=it, colour=wording.say(random, colour))
    return Example(prompt, _recoloured(source, colour, count), (source,))


def _move(random: Random) -> Example:
    source, place = _source(random, random.choice((1, 1, 1, 2))), random.choice(list(PLACES))
    moved = replace(source.figures[0], x=PLACES[place][0], y=PLACES[place][1])
    prompt = random.choice(wording.MOVE).format(it=_refer(random, source), place=wording.say(random, place))
    return Example(prompt, replace(source, figures=(moved, *source.figures[1:])), (source,))


def _remove_background(random: Random) -> Example:
    source, prompt = _source(random, random.choice((1, 1, 2))), random.choice(wording.REMOVE_BACKGROUND)
    if random.random() < 0.15:
        prompt = wording.RGBA.format(wording.capitalised(prompt))
    return Example(prompt, Scene(source.figures, "transparent"), (source,))


def _recolour_background(random: Random) -> Example:
    source, colour = _source(random, random.choice((1, 1, 2))), random.choice(list(COLOURS))
    prompt = random.choice(wording.RECOLOUR).format(it="the background", colour=wording.say(random, colour))
    return Example(prompt, Scene(source.figures, colour), (source,))


def _recolour_under_mask(random: Random) -> Example:
    """The mask alone says which figure is meant."""
    while True:
        source, colour = _source(random, random.choice((1, 2, 2))), random.choice(list(COLOURS))
        chosen, *others = source.figures
        window = _window(random, chosen)
        if all(max(abs(f.x - window.x), abs(f.y - window.y)) > 0.88 * window.radius + 0.05 for f in others):
            break
    it = "it" if random.random() < 0.7 else _refer(random, source)
    prompt = random.choice(wording.RECOLOUR).format(it=it, colour=wording.say(random, colour))
    return Example(prompt, _recoloured(source, colour, 1), (source, Scene((window,), "black")))


def _window(random: Random, figure: Figure) -> Figure:
    """The white part of a mask: a patch around the figure, or the whole of its side of the picture."""
    if random.random() < 0.6:
        radius = figure.radius * random.uniform(1.15, 1.7)
        return Figure(random.choice(("square", "circle")), "white", figure.x, figure.y, radius)
    reach = 0.88 - figure.radius - random.uniform(0, 0.12)  # A square of radius 1 reaches 0.88 each way.
    dx, dy = random.choice(((1, 0), (-1, 0), (0, 1), (0, -1)))
    return Figure("square", "white", figure.x + dx * reach, figure.y + dy * reach, 1)


# For each count of references, the kinds of example and their shares.
KINDS: tuple[dict[Callable[[Random], Example], float], ...] = (
    {_one_figure: 0.65, _two_figures: 0.35},
    {_recolour: 0.4, _move: 0.35, _remove_background: 0.15, _recolour_background: 0.1},
    {_recolour_under_mask: 1},
)
