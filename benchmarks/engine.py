"""The engine's speed and memory at full size, with the library floor and compiled diffusers in the same run.

python -m benchmarks.engine [--only PART ...] [--json FILE] [--chart FILE]
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import accuracy, kernels, served
from benchmarks import one_stream as one
from benchmarks import two_stream as two
from benchmarks.chart import draw_chart
from benchmarks.report import Report
from benchmarks.timing import gpu_and_torch
from harness.full_size import FAMILIES, Bench, configuration, free_memory
from harness.random_checkpoint import RandomLoras
from inkmill.pipeline.families.qwen_image.config import TransformerConfig, matrix_layouts

Part = Callable[[Report, Any], None]

_EIGHT_BITS = {name: {"precision": name, "encoder_precision": name} for name in ("fp8", "int8")}
_SMALL_CARD = {"precision": "int8", "memory_gib": 22}
_LIGHTNING_LAYERS = {
    name: layout
    for name, layout in matrix_layouts(TransformerConfig()).items()
    if name.endswith((".qkv", ".out", ".up", ".down"))
}

# Each engine's options, and the parts that run on it. Under None are those that need no engine here.
PLAN: list[tuple[dict[str, Any] | None, list[Part]]] = [
    (
        {"loras": RandomLoras()},
        [
            one.whole_jobs,
            one.step,
            one.earlier_release,
            served.served,
            one.peer,
            one.extras,
            one.references,
            one.same_bytes,
            one.other_shapes,
            one.largest_job,
            one.one_rank,
        ],
    ),
    (_EIGHT_BITS["int8"] | {"loras": RandomLoras()}, [one.int8, served.served_int8]),
    (_EIGHT_BITS["fp8"], [one.fp8]),
    ({"offload": True, "memory_gib": 22}, [one.offloaded]),
    ({"kernels": "fused"}, [one.portable, one.portable_int8]),
    (
        {"family": "qwen-image", "loras": RandomLoras(_LIGHTNING_LAYERS, 64, two.OTHER_ADAPTERS)},
        [two.one_pass, two.lightning, two.other_adapters, two.two_stream_peer],
    ),
    ({"family": "qwen-image-edit"}, [two.one_pass, two.two_stream_peer]),
    (_SMALL_CARD | {"encoder_precision": "int8"}, [two.small_card]),
    *((_SMALL_CARD | {"family": family, "offload": True}, [two.small_card]) for family in FAMILIES[1:]),
    (
        None,
        [
            kernels.attention,
            accuracy.eight_bit_errors,
            served.served_exact_size,
            served.served_two_stream,
            served.served_short_edit,
        ],
    ),
]


def measure(choices: dict[str, Any] | None, parts: list[Part]) -> Report:
    report = Report(gpu_and_torch())
    bench = None
    if choices is not None:
        bench = Bench(**choices)
        bench.engine.warm_up()
    for part in parts:
        began = time.perf_counter()
        part(report, bench)
        free_memory()
        print(f"({part.__name__} took {time.perf_counter() - began:.0f} s)", flush=True)
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(dict.fromkeys(part.__name__ for _, parts in PLAN for part in parts))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path, help="an SVG of the 1024x1024 step times")
    arguments = parser.parse_args()
    for family in FAMILIES:
        configuration(family)
    # A process for each engine, so that its peak memory holds nothing that another left behind.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    reports = []
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for choices, parts in PLAN:
            chosen = [part for part in parts if part.__name__ in arguments.only]
            if chosen:
                reports.append(pool.submit(measure, choices, chosen).result())
    report = Report(reports[0].hardware, dict(item for each in reports for item in each.figures.items()))
    if arguments.chart:
        arguments.chart.write_text(draw_chart(report))
    return report.finish(arguments.json)


if __name__ == "__main__":
    sys.exit(main())
