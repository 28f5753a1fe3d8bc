"""Each of a layer's operations at 1024x1024, epilogue included, beside the bare library call.

python -m benchmarks.kernels

With the `fa3-fwd` package installed, attention is also timed against FlashAttention 3.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.floor import library_attention, library_product, random
from benchmarks.report import Report
from benchmarks.timing import gpu_and_torch, graphed, race
from inkmill.pipeline.families.qwen_image_21.config import TransformerConfig
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.hopper.kernels import HopperKernels
from inkmill.pipeline.kernels.pack import Lane
from inkmill.pipeline.kernels.triton.kernels import FusedKernels

MODEL = TransformerConfig()
ROWS = 4096
REPEATS = 8
WIDTH = MODEL.width
HIDDEN = MODEL.hidden
SHAPE = (torch.bfloat16, MODEL.attention_head_dim, MODEL.eps)
PRODUCTS = {
    "qkv": (3 * WIDTH, WIDTH),
    "out": (WIDTH, WIDTH),
    "swiglu": (2 * HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
}


def operation(kernels: FusedKernels, name: str, form: Format) -> Callable[[], object]:
    pack = kernels.pack([Lane(random(ROWS, 128).float())])
    factors = random(len(pack.table), 5, WIDTH).float()[:, 0].div_(100)
    if name == "norm":
        return partial(kernels.modulate, random(ROWS, WIDTH), factors, None, pack, form)
    if name == "rounding":
        return partial(kernels.operand, random(ROWS, HIDDEN), form)
    columns, inner = PRODUCTS[name]
    x = kernels.operand(random(ROWS, inner), form)
    matrices = [kernels.operand(random(columns, inner) / inner**0.5, form)]
    if name == "qkv":
        return partial(kernels.qkv, x, matrices, random(1, 2, 128).float(), pack)
    if name == "swiglu":
        return partial(kernels.swiglu, x, matrices, pack)
    return partial(kernels.accumulate, random(ROWS, WIDTH), x, matrices, factors, pack)


def microseconds(
    entrants: dict[str, Callable[[], object]], turn_seconds: float, rounds: int = 3
) -> dict[str, float]:
    def repeated(work: Callable[[], object]) -> Callable[[], None]:
        return graphed(lambda: [work() for _ in range(REPEATS)])

    times = race({label: repeated(work) for label, work in entrants.items()}, turn_seconds, rounds)
    return {label: 1000 * ms / REPEATS for label, ms in times.items()}


def attention(report: Report, *_: object) -> None:
    """One image's rows attend to each other, with no prefix, in 32 heads of 128."""
    kernels = HopperKernels(*SHAPE)
    heads = MODEL.num_attention_heads
    for rows in (4096, 16384):
        qkv = random(rows, 3 * WIDTH)
        entrants = {
            "inkmill_us": partial(kernels.attend, qkv, kernels.pack([Lane(random(rows, 128).float())]), 0),
            "cudnn_us": library_attention(heads, rows),
        }
        if find_spec("fa3_fwd_interface"):
            from fa3_fwd_interface import flash_attn_func

            sides = (side.contiguous() for side in qkv.view(1, rows, 3, heads, 128).unbind(2))
            entrants["fa3_us"] = partial(flash_attn_func, *sides)
        times = microseconds(entrants, 0.3)
        if "fa3_us" in times:
            ratio = times["inkmill_us"] / times["fa3_us"]
            report.add(f"attention at {rows} rows, divided by FlashAttention 3", ratio, at_most=1, **times)
        else:
            report.add(
                f"attention at {rows} rows, divided by cuDNN",
                times["inkmill_us"] / times["cudnn_us"],
                **times,
            )


def main() -> int:
    report = Report(gpu_and_torch())
    sets = {"fused": FusedKernels(*SHAPE), "hopper": HopperKernels(*SHAPE)}
    attention(report)
    for form in Format:
        for name in [*PRODUCTS, "norm"] + ["rounding"] * (form is not Format.FULL):
            entrants = {label: operation(kernels, name, form) for label, kernels in sets.items()}
            if name in PRODUCTS and form is not Format.INT8:
                entrants["library"] = library_product(ROWS, *PRODUCTS[name], form is Format.FP8)
            times = microseconds(entrants, 0.1 if name in PRODUCTS else 0.02)
            report.add(f"{name} in {form.name.lower()}, microseconds", times.pop("hopper"), **times)
    return report.finish(None)


if __name__ == "__main__":
    sys.exit(main())
