"""The number formats that a matrix product can read, and the operator's choice of one for each layer."""

import math
from collections.abc import Sequence
from enum import Enum
from fnmatch import fnmatchcase

import torch

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.weights.rotation import GROUP


class Format(Enum):
    """Both eight-bit formats scale each row so that its largest value fills their range."""

    FULL = (None, math.inf)  # The model's working precision, which is bf16 or fp32.
    FP8 = (torch.float8_e4m3fn, 448.0)
    INT8 = (torch.int8, 127.0)  # Rows are rotated first, which spreads a large channel over its neighbours.

    def __init__(self, dtype: torch.dtype | None, largest: float) -> None:
        self.dtype = dtype
        self.largest = largest

    @classmethod
    def named(cls, precision: str) -> "Format":
        """The format that a value of `--precision` means."""
        return {"fp8": cls.FP8, "int8": cls.INT8}.get(precision, cls.FULL)

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Format":
        return _BY_DTYPE.get(dtype, cls.FULL)


_BY_DTYPE = {each.dtype: each for each in Format}


def rotation_group(width: int) -> int:
    """How many channels int8 rotates together: 256, unless a small model's rows do not divide by that."""
    group = GROUP
    while width % group:
        group //= 4
    return group


class KeptLayers:
    """The layers that `--keep-bf16` leaves in the working precision."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = patterns
        self._matched: set[str] = set()

    def format_for(self, wanted: Format, *names: str) -> Format:
        """`names` are layers that share a product. A pattern matches any run of a name's dotted parts."""
        if wanted is Format.FULL:
            return wanted
        matched = {
            pattern
            for pattern in self._patterns
            for name in names
            if fnmatchcase(f".{name}.", f"*.{pattern}.*")
        }
        self._matched |= matched
        return Format.FULL if matched else wanted

    def finish(self) -> None:
        """Refuse a pattern that kept nothing."""
        idle = [pattern for pattern in self._patterns if pattern not in self._matched]
        if idle:
            raise SetupError(
                f"--keep-bf16 {', '.join(idle)} matches no layer that would run in eight bits. It needs "
                "int8 or fp8 as --precision or --encoder-precision, and patterns look like "
                "transformer_blocks.31, img_mlp or layers.*.mlp."
            )
