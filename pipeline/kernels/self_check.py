"""Proves each fast kernel against its plain twin, so that an untried card cannot silently draw wrongly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Pack, Segment
from inkmill.pipeline.kernels.plain import PlainKernels

# As shares of a row's length. Rounding moves a row by a third of these, and a wrong kernel by about 1.
TOLERANCE = 0.02
_EIGHT_BIT_TOLERANCE = 0.06

Result = tuple[str, Tensor, float]  # an operation, its error, and the most that is allowed


class BlockShape(NamedTuple):
    """A model's kernels are compiled for its widths, so they are checked at those widths."""

    width: int
    hidden: int
    gated: bool  # whether the MLP is SwiGLU, and not GELU
    streams: int = 1
    biased: bool = False


def check_kernels(
    kernels: Kernels, device: torch.device, shape: BlockShape, formats: Iterable[Format]
) -> dict[str, float]:
    """Each operation's largest error in any row, by its name. Raises SetupError if one is wrong."""
    if isinstance(kernels, PlainKernels):
        return {}
    trial = _Trial(kernels, device, shape)
    results = [*trial.attention(), *trial.pixels()]
    for form in formats:
        results += trial.products(form)
    return judge(kernels, results)


def judge(kernels: Kernels, results: Sequence[Result]) -> dict[str, float]:
    errors = dict(
        zip((name for name, _, _ in results), torch.stack([e for _, e, _ in results]).tolist(), strict=True)
    )
    wrong = [
        f"{name} by {errors[name]:.1%}" for name, _, tolerance in results if not errors[name] <= tolerance
    ]
    if wrong:
        raise SetupError(
            f"On this device, the {kernels.name} kernels differ from their plain twins: {', '.join(wrong)}. "
            "Their pictures would be wrong. Use --kernels plain, which is slower, and report the device."
        )
    return errors


class _Trial:
    """Random inputs for one pack, which has a whole block, a ragged one and a short one."""

    def __init__(self, kernels: Kernels, device: torch.device, shape: BlockShape) -> None:
        self._fast = kernels
        self._plain = PlainKernels(kernels.dtype, kernels.head_dim, kernels.eps)
        self._shape = shape
        self._generator = torch.Generator(device).manual_seed(0)
        image = Lane(self._rotation(kernels.block_rows * 7 // 4))
        text = Lane(self._rotation(kernels.block_rows // 8 + 1))
        if shape.streams == 1:
            prefix = Segment(*(KvTensor(self._random(2, 37, shape.width)) for _ in range(2)))
            lanes = [replace(image, prefix=(prefix,)), replace(text, causal=True)]
        else:
            lanes = [replace(image, group=0), replace(text, stream=1, group=0)]
        self._pack: Pack = kernels.pack(lanes)

    def attention(self) -> Iterator[Result]:
        qkv = self._random(self._pack.rows, 3 * self._shape.width)
        got, wanted = (each.attend(qkv, self._pack, 1) for each in (self._fast, self._plain))
        yield self._compare("attention", got, wanted)

    def products(self, form: Format) -> Iterator[Result]:
        fast, plain, pack = self._fast, self._plain, self._pack
        width, hidden, gated, streams, biased = self._shape
        label = "" if form is Format.FULL else f" in {form.name.lower()}"
        tolerance = TOLERANCE if form is Format.FULL else _EIGHT_BIT_TOLERANCE
        # The strides are those of the models' own tables, which are compiled in.
        factors = pack.per_block(self._random(len(pack.lanes), 6 if biased else 5, width).float().unbind())
        scale, gate, shift = factors[:, 0], factors[:, 1], factors[:, 2] if biased else None

        x = self._random(pack.rows, width)
        normed, wanted = (each.modulate(x, scale, shift, pack, form) for each in (fast, plain))
        yield self._compare(f"norm{label}", normed.restored, wanted.restored, tolerance)
        wide = self._random(pack.rows, hidden)
        rounded, wanted_wide = (each.operand(wide, form) for each in (fast, plain))
        yield self._compare(f"rounding{label}", rounded.restored, wanted_wide.restored, tolerance)

        gains = self._random(streams, 2, fast.head_dim).float()
        ours, theirs = self._matrices(3 * width, width, form)
        yield self._compare(
            f"qkv{label}",
            fast.qkv(wanted, ours, gains, pack),
            plain.qkv(wanted, theirs, gains, pack),
            tolerance,
        )
        ours, theirs = self._matrices(hidden * (1 + gated), width, form)
        name = "swiglu" if gated else "gelu"
        outputs = (getattr(fast, name)(wanted, ours, pack), getattr(plain, name)(wanted, theirs, pack))
        yield self._compare(f"{name}{label}", *outputs, tolerance)
        ours, theirs = self._matrices(width, hidden, form)
        total = x.clone()
        fast.accumulate(total, wanted_wide, ours, gate, pack)
        plain.accumulate(x, wanted_wide, theirs, gate, pack)
        yield self._compare(f"accumulate{label}", total, x, tolerance)

    def pixels(self) -> Iterator[Result]:
        channels = 96
        x = self._random(5, 38, channels)
        phases = self._random(6, 39, 4 * channels)
        bias, gain = self._random(2, channels).float()
        operations = {
            "pixel_norm": (x, bias, gain),
            "pixel_sum": (x, bias, x),
            "interleave": (phases, bias, None, None),
        }
        for name, arguments in operations.items():
            got, wanted = (getattr(each, name)(*arguments) for each in (self._fast, self._plain))
            yield name, row_errors(got, wanted).max(), TOLERANCE

    def _matrices(self, columns: int, inner: int, form: Format) -> tuple[list[Operand], list[Operand]]:
        """The same weights for each stream, as the fast kernels and as the plain ones read them."""
        plain = []
        for _ in range(self._shape.streams):
            matrix = self._fast.operand(self._random(columns, inner).div_(inner**0.5), form)
            plain.append(matrix._replace(bias=self._random(columns) if self._shape.biased else None))
        return [matrix._replace(data=self._fast.arrange(matrix.data)) for matrix in plain], plain

    def _compare(self, name: str, got: Tensor, wanted: Tensor, tolerance: float = TOLERANCE) -> Result:
        errors = row_errors(got, wanted)
        return name, torch.cat([errors[span] for span in self._pack.spans]).max(), tolerance

    def _rotation(self, rows: int) -> Tensor:
        angles = 3 * self._random(rows, self._fast.head_dim // 2).float()
        return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)

    def _random(self, *shape: int) -> Tensor:
        generator = self._generator
        return torch.randn(shape, generator=generator, device=generator.device, dtype=self._fast.dtype)


def row_errors(got: Tensor, wanted: Tensor) -> Tensor:
    errors: Tensor = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)
    return errors
