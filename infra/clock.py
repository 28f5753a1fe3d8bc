"""This process's own opinion of the time, for decisions that one wrong clock must not make alone."""

import time

_STARTED = time.time()
_STARTED_MONOTONIC = time.monotonic()


def time_bounds() -> tuple[float, float]:
    """The earliest and the latest that it may be. They part if the machine's clock has jumped."""
    steady = _STARTED + time.monotonic() - _STARTED_MONOTONIC
    wall = time.time()
    return min(steady, wall), max(steady, wall)
