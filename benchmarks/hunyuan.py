"""HunyuanImage-3.0 at full size with random weights, on a GPU.

python -m benchmarks.hunyuan [steps] [tokens] [served] [offload] [accuracy] [--profile] [--json FILE]
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn import functional

from benchmarks.floor import in_every_layer, library_attention, library_product, random
from benchmarks.report import Report
from benchmarks.served import usual_time
from benchmarks.timing import gpu_and_torch, graphed, peak_gib, race, seconds, stepping
from harness import random_family
from harness.full_size import PROMPT, Bench, free_memory, picture
from harness.hunyuan_full_size import configuration, evenly_routed_weights, random_weights, steered_logits
from inkmill.cli.up.private_service import private_service
from inkmill.pipeline.diffusion.denoiser import Move
from inkmill.pipeline.kernels.experts import Experts
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.pack import Lane
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.kernels.triton.experts import FusedExperts
from inkmill.pipeline.networks.language.passes import Attending

DRAWING = {"bot_task": "vanilla", "size": "1024x1024"}
LOADING = "inkmill.pipeline.families.hunyuan_image.loading"
ROWS = 2 * 4096
WIDTH = 4096
HIDDEN = 3072
FOURFOLD_BIAS = 1.17  # On one expert's logit, it gives that one half of the rows, and not an eighth.


def load(layers=32, weights=evenly_routed_weights, **options):
    return Bench(configured=configuration(layers=layers), weights=weights, **options)


def profile(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(work)
    for row in sorted(profiler.key_averages(), key=lambda row: -row.device_time_total)[:18]:
        print(f"{row.device_time_total:8.0f} us in {row.count:4} launches of {row.key[:70]}")


def dense_floor(layers, prefix):
    """Each row's eight routed experts as one dense product in fp8, the other products, and attention."""
    shapes = [(8 * ROWS, 2 * HIDDEN, WIDTH), (8 * ROWS, WIDTH, HIDDEN), (ROWS, 2 * HIDDEN, WIDTH)]
    shapes += [(ROWS, WIDTH, HIDDEN), (ROWS, 6144, WIDTH), (ROWS, WIDTH, WIDTH)]
    layer = [library_product(*shape, fp8=True) for shape in shapes]
    return in_every_layer([*layer, *[library_attention(32, ROWS // 2, prefix, key_heads=8)] * 2], layers)


def library_grouped(logits):
    """One layer's two routed products by torch's grouped product in fp8, on rows that are already sorted."""
    counts = logits[:ROWS].topk(8).indices.flatten().bincount(minlength=64)
    ends = counts.cumsum(0).int()
    by_row = functional.ScalingType.RowWise
    plain = PlainKernels(torch.bfloat16, 0, 0)
    products = []
    for columns, inner in ((2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)):
        x = plain.operand(random(8 * ROWS, inner), Format.FP8)
        one = plain.operand(random(columns, inner), Format.FP8)
        weights = one.data.repeat(64, 1, 1).transpose(1, 2)
        products.append((x.data, weights, x.scale, by_row, one.scale.repeat(64, 1), by_row))
    return lambda: [functional.scaled_grouped_mm(*each, offs=ends, use_fast_accum=True) for each in products]


@torch.inference_mode()
def our_mixture(bench):
    """One layer's whole MLP: the norm, routing, the routed and shared experts, rounding and the sum."""
    model = bench.engine.denoiser.model
    run = Attending(model.kernels, model.kernels.pack([Lane(random(ROWS, 128).float())]), model.ones)
    x = random(ROWS, WIDTH)
    return graphed(lambda: model.decoder.layers[0].mlp(x.clone(), run))


@torch.inference_mode()
def steps(report, args, bench):
    logits = steered_logits()
    task = bench.start(**DRAWING)
    prefix = sum(part.tokens for part in task.recipe.branches[0].picture.prefix)
    floor = dense_floor(args.layers, prefix)
    step = stepping(bench, task)
    for name, bias in {"even routing": 0, "a fourfold expert": FOURFOLD_BIAS}.items():
        logits[:, 0] += bias
        busiest = logits[:ROWS].topk(8).indices.flatten().bincount().max().item() / (ROWS / 8)
        times = race({"floor_ms": floor, "inkmill_ms": step})
        ratio = times["inkmill_ms"] / times["floor_ms"]
        report.add(
            f"a guided step with {name}, divided by its floor", ratio, at_most=1.15, busiest=busiest, **times
        )
        times = race({"torch_ms": library_grouped(logits), "inkmill_ms": our_mixture(bench)}, 0.3)
        report.add(
            f"a whole MLP with {name}, divided by torch's routed products",
            times["inkmill_ms"] / times["torch_ms"],
            **times,
        )
        logits[:, 0] -= bias
    if args.profile:
        profile(step)
        profile(lambda: bench.engine.finish(task.samples[0]))
    report.add("decoding, ms", 1000 * seconds(lambda: bench.engine.finish(task.samples[0])))
    bench.engine.release(task)
    del floor
    report.add("reading a prompt, ms", 1000 * seconds(lambda: bench.engine.release(bench.start(**DRAWING))))
    edit = {"files": [picture(0)], "num_inference_steps": 2, "max_tokens": 8}
    report.add("peak GiB of an edit with reasoning", peak_gib(lambda: bench.draw(**edit)))


def tokens(report, args, bench):
    def texts(count):
        jobs = [{"prompt": f"{PROMPT} {index}", "use_system_prompt": "en_unified"} for index in range(count)]
        return [bench.start(output="text", max_tokens=400, **job) for job in jobs]

    def write(tasks, count):
        for _ in range(count):
            bench.engine.step([task.samples[0] for task in tasks])

    for count, most in {1: 5, 8: 20}.items():
        tasks = texts(count)
        write(tasks, 20)
        taken = statistics.median(seconds(lambda tasks=tasks: write(tasks, 50)) for _ in range(3))
        report.add(f"a token for each of {count} texts, ms", 20 * taken, at_most=most)
        if args.profile:
            profile(lambda tasks=tasks: write(tasks, 1))
        for task in tasks:
            bench.engine.release(task)


def in_one_engine(report, args):
    bench = load(args.layers, precision="int8", kernels=args.kernels)
    bench.engine.warm_up()
    for part in (steps, tokens):
        if part.__name__ in args.parts:
            part(report, args, bench)
            free_memory()


def served(report, args):
    for name, distilled, most in (
        ("Instruct, 50 guided steps", False, 11.5),
        ("Distil, 8 steps", True, 1.25),
    ):
        folder = configuration(distilled, args.layers)
        random_family.install(folder / "plug-in")
        with private_service(
            f"--family={random_family.NAME}", f"--model={folder}", "--precision=int8"
        ) as client:
            report.add(
                f"POST to stored PNG, {name}",
                usual_time(client, 3 if distilled else 1, **DRAWING),
                at_most=most,
            )


def offload(report, args):
    """It leaves on the host what an 80 GB card has no room for."""
    bench = load(precision="int8", offload=True, memory_gib=79)
    store = bench.engine.denoiser.experts
    bench.engine.warm_up()
    report.add(
        "seconds for an edit of 8 steps that writes 16 tokens",
        seconds(lambda: bench.draw([picture(0)], num_inference_steps=8, max_tokens=16)),
    )
    host = torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    room = host.cuda()
    bandwidth = len(host) / min(seconds(lambda: room.copy_(host, non_blocking=True)) for _ in range(3))
    step = stepping(bench, bench.start(**DRAWING))
    times = race({"step_ms": step}, 1.5, 1) | {"transfers_ms": 1000 * store.host_bytes / bandwidth}
    with patch.object(store, "_copy"):  # The buffers then keep whichever experts they have.
        times |= race({"computing_ms": step}, 1.5, 1)
    ratio = times["step_ms"] / max(times["transfers_ms"], times["computing_ms"])
    report.add(
        "an offloaded step, divided by the larger of its parts",
        ratio,
        at_most=1.15,
        host_gb=store.host_bytes / 1e9,
        **times,
    )


@torch.inference_mode()
def accuracy(report, args):
    """The velocity's error after a few layers. Rounding can flip a router, so fp32's choices are imposed."""
    recorded = []
    real = Experts.logits

    def velocity(precision):
        bench = load(args.accuracy_layers, random_weights, precision=precision, no_writing=True)
        task = bench.start(**DRAWING, guidance_scale=1)
        denoiser = bench.engine.denoiser
        (branch,) = task.recipe.branches
        (hidden,), _ = denoiser.advance([Move(branch, task.samples[0].latents, 25)])
        return denoiser.read_out(branch, hidden, 25)

    def record(self, x, router, pack):
        logits = real(self, x, router, pack)
        recorded.append([logits[span] for span in pack.spans])
        return logits

    with patch.object(Experts, "logits", record):
        exact = velocity("fp32")
    for precision in ("bf16", "int8"):
        free_memory()
        replay = iter(recorded)

        def imposed(_, x, router, pack, replay=replay):
            logits = x.new_zeros(len(x), len(router.weights), dtype=torch.float32)
            for span, theirs in zip(pack.spans, next(replay), strict=True):
                logits[span] = theirs
            return logits

        with patch.object(FusedExperts, "logits", imposed), patch(f"{LOADING}.check_experts"):
            error = float((velocity(precision) - exact).norm() / exact.norm())
        report.add(f"the velocity's error in {precision}, after {args.accuracy_layers} layers", error)


def measure(part, args):
    report = Report(gpu_and_torch())
    part(report, args)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "tokens", "served"])
    parser.add_argument("--layers", type=int, default=32, help="fewer, for a card that cannot hold them all")
    parser.add_argument("--accuracy-layers", type=int, default=6, help="as many as fit in fp32")
    parser.add_argument("--kernels", choices=["hopper", "fused"])
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    parts = [in_one_engine] if {"steps", "tokens"} & set(args.parts) else []
    parts += [part for part in (served, offload, accuracy) if part.__name__ in args.parts]
    report = Report(gpu_and_torch())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for part in parts:
            report.figures |= pool.submit(measure, part, args).result().figures
    return report.finish(args.json)


if __name__ == "__main__":
    sys.exit(main())
