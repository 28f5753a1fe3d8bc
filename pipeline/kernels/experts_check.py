"""Proves the kernels of a decoder with experts against their plain twins, for many rows and for a few."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.kernels.experts import Bank, Router, Routing
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Pack, Places, Segment, lay_out
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.kernels.select import few_row_kernels
from inkmill.pipeline.kernels.self_check import TOLERANCE, Result, judge, row_errors

_TRIED_EXPERTS = 3  # The last ones, which include the shared. All the rows are steered to the first of them.


class ExpertShape(NamedTuple):
    width: int
    hidden: int
    key_width: int
    routed: int
    top_k: int
    shared: int


def check_experts(
    kernels: Kernels, device: torch.device, shape: ExpertShape, form: Format
) -> dict[str, float]:
    """Each operation's largest error in any row, by its name. Raises SetupError if one is wrong."""
    if isinstance(kernels, PlainKernels):
        return {}
    many = _Trial(kernels, device, shape, form)
    prefix = (Segment(*(KvTensor(many.random(2, 37, shape.key_width)) for _ in range(2))),)
    picture = Lane(many.rotation(kernels.block_rows * 5 // 4), prefix, group=0)
    pack = kernels.pack([picture, Lane(many.rotation(3), prefix, causal=True, group=0)])
    results = [*many.attention(pack), *many.experts(pack)]

    few = _Trial(few_row_kernels(kernels), device, shape, form, arranger=kernels)
    pack = lay_out([Lane(few.rotation(2))], 2, kernels.dtype, kernels.address)
    for name, error, most in [*few.next_tokens(pack), *few.experts(pack)]:
        results.append((f"{name} for a few rows", error, most))
    return judge(kernels, results)


class _Trial:
    def __init__(
        self,
        kernels: Kernels,
        device: torch.device,
        shape: ExpertShape,
        form: Format,
        arranger: Kernels | None = None,
    ) -> None:
        self._fast = kernels
        self._plain = PlainKernels(
            kernels.dtype, kernels.head_dim, kernels.eps, kernels.shared_heads, kernels.late_gains
        )
        self._arranger = arranger or kernels
        self._shape = shape
        self._form = form
        self._generator = torch.Generator(device).manual_seed(0)

    def attention(self, pack: Pack) -> Iterator[Result]:
        qkv, results = self._qkv(pack)
        yield from results
        yield self._compare(
            "attention", pack, *(each.attend(qkv, pack, 1) for each in (self._fast, self._plain))
        )

    def next_tokens(self, pack: Pack) -> Iterator[Result]:
        qkv, results = self._qkv(pack)
        yield from results
        head_dim = self._fast.head_dim
        caches = [self.random(300, 2, 2, self._shape.key_width // head_dim, head_dim) for _ in range(2)]
        copies = [cache.clone() for cache in caches]
        got = self._fast.attend_cached(qkv, Places.of(caches, [290, 0]), 1)
        yield self._compare(
            "attention", pack, got, self._plain.attend_cached(qkv, Places.of(copies, [290, 0]), 1)
        )
        yield self._compare(
            "the cache", pack, *(torch.stack(each).flatten(1) for each in (caches, copies)), most=0
        )

    def experts(self, pack: Pack) -> Iterator[Result]:
        width, hidden, _, routed, top_k, shared = self._shape
        fast = self._fast.experts
        plain = self._plain.experts
        x = self.random(pack.rows, width)
        router = Router.of(self.random(routed, width).float() / width**0.5, self._fast.dtype, top_k, shared)
        logits = plain.logits(x, router, pack)
        yield self._compare("the router", pack, fast.logits(x, router, pack), logits)
        first = routed + shared - _TRIED_EXPERTS
        logits[:, first] += 10
        ours, theirs = (each.route(logits, router, pack) for each in (fast, plain))
        yield self._compare("the routing", pack, ours.experts + 1, theirs.experts + 1, most=0)

        rows = self._plain.operand(x, self._form)
        wide = self._plain.operand(self.random(ours.experts.numel(), hidden), self._form)
        for name, source, columns, inner in (
            ("swiglu", rows, 2 * hidden, width),
            ("project", wide, width, hidden),
        ):
            outputs = []
            pairs = zip(
                (fast, plain), (ours, theirs), self._matrices(columns, inner, _TRIED_EXPERTS), strict=True
            )
            for experts, routing, matrices in pairs:
                outputs.append(x.new_zeros(ours.experts.numel(), hidden if name == "swiglu" else width))
                getattr(experts, name)(source, [Bank(first, matrices)], routing, outputs[-1])
            yield self._compare(f"the experts' {name}", pack, *(each.view(len(x), -1) for each in outputs))
        yield self._combining(x, ours, theirs)

    def random(self, *shape: int) -> Tensor:
        generator = self._generator
        return torch.randn(shape, generator=generator, device=generator.device, dtype=self._fast.dtype)

    def rotation(self, rows: int) -> Tensor:
        angles = 3 * self.random(rows, self._fast.head_dim // 2).float()
        return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)

    def _combining(self, x: Tensor, ours: Routing, theirs: Routing) -> Result:
        parts = self.random(ours.experts.numel(), x.shape[1])
        got = x.clone()
        self._fast.experts.combine(got, parts, ours)
        self._plain.experts.combine(x, parts, theirs)
        return self._compare("the sum of the parts", ours.pack, got, x)

    def _qkv(self, pack: Pack) -> tuple[Tensor, list[Result]]:
        fast = self._fast
        plain = self._plain
        width = self._shape.width
        x = self.random(pack.rows, width)
        gain = self.random(width).float()
        normed, wanted = (each.rms_norm(x, gain, pack, self._form) for each in (fast, plain))
        gains = self.random(1, 2, fast.head_dim).float()
        ours, theirs = self._matrices((fast.shared_heads + 2) * self._shape.key_width, width)
        qkv = plain.qkv(wanted, [theirs], gains, pack)
        return qkv, [
            self._compare("norm", pack, normed.restored, wanted.restored, most=3 * TOLERANCE),
            self._compare("qkv", pack, fast.qkv(wanted, [ours], gains, pack), qkv),
        ]

    def _matrices(self, columns: int, inner: int, *count: int) -> tuple[Operand, Operand]:
        """The same weights, as the fast kernels and as the plain ones read them."""
        flat = self._arranger.operand(
            self.random(*count, columns, inner).flatten(0, -2) / inner**0.5, self._form
        )
        scale = None if flat.scale is None else flat.scale.view(*count, columns)
        arranged = self._arranger.arrange(flat.data)
        return Operand(arranged.view(*count, columns, inner), scale), Operand(
            flat.data.view(*count, columns, inner), scale
        )

    def _compare(self, name: str, pack: Pack, *pair: Tensor, most: float = TOLERANCE) -> Result:
        """`pair` is the fast result and the plain one."""
        errors = row_errors(*pair)
        return name, torch.cat([errors[span] for span in pack.spans]).max(), most
