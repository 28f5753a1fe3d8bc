"""Chooses a Triton kernel's tiling by what the compiler reports, so that it fits an untried card."""

from collections.abc import Mapping, Sequence
from typing import Any

from triton.runtime.errors import OutOfResources


class Tiled:
    """A kernel with its tilings, the fastest first. One that does not fit the card is dropped."""

    def __init__(self, kernel: Any, tilings: Sequence[Mapping[str, int]]) -> None:
        self._kernel = kernel
        self.tilings = list(tilings)

    def launch(self, grid: Any, *arguments: object, **named: object) -> None:
        while True:
            try:
                self._kernel[grid](*arguments, **named, **self.tilings[0])
            except OutOfResources:  # Triton raises it on loading the kernel, before anything has run.
                if len(self.tilings) == 1:
                    raise
                del self.tilings[0]
            else:
                return
