"""What the miniature knows: flat shapes on flat backgrounds, and which of them it is never shown."""

import itertools
import math
from dataclasses import dataclass
from random import Random

Rgba = tuple[float, float, float, float]

SHAPES = ("circle", "square", "triangle", "star", "diamond")
COLOURS: dict[str, Rgba] = {
    "red": (0.90, 0.12, 0.12, 1),
    "orange": (1.00, 0.55, 0.05, 1),
    "yellow": (1.00, 0.90, 0.10, 1),
    "green": (0.12, 0.68, 0.22, 1),
    "cyan": (0.15, 0.85, 0.92, 1),
    "blue": (0.12, 0.28, 0.92, 1),
    "purple": (0.55, 0.15, 0.72, 1),
    "pink": (1.00, 0.58, 0.78, 1),
    "white": (1.00, 1.00, 1.00, 1),
    "grey": (0.52, 0.52, 0.52, 1),
    "black": (0.00, 0.00, 0.00, 1),
}
BACKGROUNDS: dict[str, Rgba] = {**COLOURS, "transparent": (0.5, 0.5, 0.5, 0)}
# (x, y) as fractions of the width and the height.
PLACES = {
    "top left": (0.275, 0.275),
    "top": (0.5, 0.275),
    "top right": (0.725, 0.275),
    "left": (0.275, 0.5),
    "centre": (0.5, 0.5),
    "right": (0.725, 0.5),
    "bottom left": (0.275, 0.725),
    "bottom": (0.5, 0.725),
    "bottom right": (0.725, 0.725),
}
# Radii as fractions of the shorter side.
SIZES = {"small": 0.13, "medium": 0.175, "large": 0.22}


@dataclass(frozen=True)
class Figure:
    """One shape in a scene. Its position and radius are fractions of the picture's size."""

    shape: str
    colour: str
    x: float
    y: float
    radius: float
    tint: tuple[float, float, float] = (0, 0, 0)  # Added to the named colour.

    @property
    def place(self) -> str:
        return nearest_place(self.x, self.y)

    @property
    def size(self) -> str:
        return min(SIZES, key=lambda name: abs(SIZES[name] - self.radius))


@dataclass(frozen=True)
class Scene:
    """A background and the figures on it."""

    figures: tuple[Figure, ...]
    background: str
    tint: tuple[float, float, float] = (0, 0, 0)

    @property
    def legible(self) -> bool:
        """No figure has the background's colour or touches another."""
        return all(figure.colour != self.background for figure in self.figures) and all(
            math.dist((a.x, a.y), (b.x, b.y)) > 1.02 * (a.radius + b.radius)
            for a, b in itertools.combinations(self.figures, 2)
        )

    @property
    def held_out(self) -> bool:
        """Whether any figure is a combination that is kept for scoring."""
        return any((f.shape, f.colour, f.place, self.background) in HELD_OUT for f in self.figures)


def nearest_place(x: float, y: float) -> str:
    column, row = ((value > 0.385) + (value > 0.615) for value in (x, y))
    return list(PLACES)[3 * row + column]


def random_figure(random: Random, place: str | None = None) -> Figure:
    x, y = PLACES[place or random.choice(list(PLACES))]
    return Figure(
        shape=random.choice(SHAPES),
        colour=random.choice(list(COLOURS)),
        x=x + random.uniform(-0.02, 0.02),
        y=y + random.uniform(-0.02, 0.02),
        radius=random.choice(list(SIZES.values())) + random.uniform(-0.012, 0.012),
    )


def _held_out() -> frozenset[tuple[str, str, str, str]]:
    """Hold out one in 13 combinations of shape, colour, place and background, covering every value."""
    axes = [list(enumerate(axis)) for axis in (SHAPES, COLOURS, PLACES, BACKGROUNDS)]
    return frozenset(
        (shape, colour, place, background)
        for (i, shape), (j, colour), (k, place), (m, background) in itertools.product(*axes)
        if (i + 2 * j + 3 * k + 5 * m) % 13 == 1 and colour != background
    )


HELD_OUT = _held_out()
