"""Each of a layer's operations at 1024x1024, epilogue included, beside the bare library call.

python -m benchmarks.kernels
"""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.floor import library_attention, library_product, random
from benchmarks.timing import graphed, race
from inkmill.pipeline.families.qwen_image_21.config import TransformerConfig
from inkmill.pipeline.kernels.fused import FusedKernels
from inkmill.pipeline.kernels.hopper import HopperKernels
from inkmill.pipeline.kernels.pack import Lane, Plane, Segment, lay_out

MODEL, ROWS, PREFIX, REPEATS = TransformerConfig(), 4096, 30, 8
WIDTH, HIDDEN = MODEL.width, MODEL.hidden
PRODUCTS = {
    "qkv": (3 * WIDTH, WIDTH),
    "out": (WIDTH, WIDTH),
    "swiglu": (2 * HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
}


def operation(kernels: FusedKernels, name: str, fp8: bool) -> Callable[[], object]:
    prefix = Segment(Plane(random(1, PREFIX, WIDTH)), Plane(random(1, PREFIX, WIDTH)))
    pack = lay_out([Lane(random(ROWS, 128).float(), (prefix,))], 256, torch.bfloat16, kernels.address)
    factors = random(ROWS // 256, WIDTH).float() / 100
    if name == "attention":
        return partial(kernels.attend, random(ROWS, 3 * WIDTH), pack, 0)
    if name == "norm":
        return partial(kernels.modulate, random(ROWS, WIDTH), factors, pack, fp8)
    columns, inner = PRODUCTS[name]
    operands = (
        kernels.operand(random(ROWS, inner), fp8),
        kernels.matrix(random(columns, inner) / inner**0.5, fp8),
    )
    if name == "qkv":
        return partial(kernels.qkv, *operands, random(2, 128).float(), pack)
    if name == "swiglu":
        return partial(kernels.swiglu, *operands, pack)
    return partial(kernels.accumulate, random(ROWS, WIDTH), *operands, factors, pack)


def repeated(work: Callable[[], object]) -> Callable[[], None]:
    return graphed(lambda: [work() for _ in range(REPEATS)])


def main() -> None:
    shape = (torch.bfloat16, MODEL.attention_head_dim, MODEL.eps)
    sets = {"fused": FusedKernels(*shape), "hopper": HopperKernels(*shape)}
    print(f"Microseconds on the {torch.cuda.get_device_name()}")
    for name, fp8 in [
        ("attention", False),
        *((name, fp8) for fp8 in (False, True) for name in [*PRODUCTS, "norm"]),
    ]:
        entrants = {label: operation(kernels, name, fp8) for label, kernels in sets.items()}
        if name == "attention":
            entrants["library"] = library_attention(MODEL, ROWS, PREFIX)
        elif name in PRODUCTS:
            entrants["library"] = library_product(ROWS, *PRODUCTS[name], fp8)
        times = race(
            {label: repeated(work) for label, work in entrants.items()}, 0.02 if name == "norm" else 0.15
        )
        cells = (f"{label} {1000 * ms / REPEATS:.0f}" for label, ms in times.items())
        print(f"{name} {'fp8' if fp8 else 'bf16'}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
