"""The engine's speed and memory at full size, with the library floor and compiled diffusers in the same run.

python -m benchmarks.engine [--only PART ...] [--json FILE] [--chart FILE]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.chart import draw_chart
from benchmarks.floor import floor_step
from benchmarks.report import Report
from benchmarks.served import served
from benchmarks.timing import peak_gib, race, seconds
from harness.full_size import PROMPT, Bench, free_memory, picture, reference_pipeline
from harness.random_checkpoint import RandomLoras
from inkmill.pipeline.diffusion.sharding import Group, ShardedTransformer
from inkmill.pipeline.diffusion.stepper import Stepper
from inkmill.pipeline.diffusion.task import ImageTask
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.kernels.pack import Lane
from inkmill.pipeline.pictures.sizes import Size


def stepping(bench: Bench, *tasks: ImageTask) -> Callable[[], None]:
    """One step, for ever: each sample starts again when it ends."""
    samples = [sample for task in tasks for sample in task.samples]
    starts = [sample.latents for sample in samples]

    def one_step() -> None:
        for sample, start in zip(samples, starts, strict=True):
            if sample.step == sample.steps:
                sample.step, sample.latents = 0, start
        bench.engine.step(samples)

    return one_step


def against_floor(report: Report, bench: Bench, name: str, at_most: float, *tasks: ImageTask) -> None:
    lanes = [
        (lane.rows, sum(part.tokens for part in lane.prefix)) for task in tasks for lane in task.recipe.lanes
    ]
    floor = floor_step(bench.model.config.transformer, lanes, bench.engine.provenance.precision == "fp8")
    times = race({"floor_ms": floor, "inkmill_ms": stepping(bench, *tasks)})
    report.add(f"{name}, over its floor", times["inkmill_ms"] / times["floor_ms"], at_most=at_most, **times)
    for task in tasks:
        bench.engine.release(task)


def whole_jobs(report: Report, bench: Bench) -> None:
    first, later = (
        seconds(lambda prompt=prompt: bench.draw(prompt=prompt)) for prompt in (PROMPT, f"{PROMPT}, again")
    )
    report.add("the first job, over a later one", first / later, at_most=1.03, first_s=first, later_s=later)
    bench.engine.cache.clear()
    report.add("peak GiB, bf16", peak_gib(lambda: bench.draw(num_inference_steps=2)), at_most=33.5)
    odd = {"width": 1184, "height": 864, "num_inference_steps": 4}
    new, known = (
        seconds(lambda prompt=prompt: bench.draw(prompt=prompt, **odd)) for prompt in ("new " * 9, "old " * 9)
    )
    report.add("a new size and prompt length, extra ms", 1000 * (new - known))


def step(report: Report, bench: Bench) -> None:
    against_floor(report, bench, "1024x1024 step", 1.05, bench.start())


def other_shapes(report: Report, bench: Bench) -> None:
    against_floor(report, bench, "four references", 1.05, bench.start([picture(seed) for seed in range(4)]))
    against_floor(report, bench, "2048x2048 step", 1.05, bench.start(size="2048x2048"))
    tasks = [bench.start(prompt=PROMPT * (index + 1), size="512x512") for index in range(4)]
    for count in range(1, 4):
        bench.engine.step([task.samples[0] for task in tasks[:count]])
    against_floor(report, bench, "four 512x512", 1.08, *tasks)

    tasks = [bench.start(prompt=f"{PROMPT} {index}", size="256x256") for index in range(16)]
    times = race({"batched_ms": stepping(bench, *tasks), "one_alone_ms": stepping(bench, tasks[0])}, 0.5)
    report.add(
        "sixteen 256x256, gain from batching",
        16 * times["one_alone_ms"] / times["batched_ms"],
        at_least=1.15,
        **times,
    )
    for task in tasks:
        bench.engine.release(task)


def references(report: Report, bench: Bench) -> None:
    def admission(files: list[bytes], prompt: str) -> float:
        task = bench.task(files, prompt=prompt)
        taken = seconds(lambda: bench.engine.start(task))
        bench.engine.release(task)
        return 1000 * taken

    for count, at_most in ((1, 0.25), (4, 0.15)):
        bench.engine.cache.clear()
        files = [picture(seed) for seed in range(count)]
        first, known = (
            admission(files, PROMPT),
            statistics.median(admission(files, f"edit {n}") for n in range(3)),
        )
        report.add(
            f"admission with {count} known, over the first",
            known / first,
            at_most=at_most,
            first_ms=first,
            known_ms=known,
        )


def largest_job(report: Report, bench: Bench) -> None:
    bench.engine.cache.clear()
    largest = {"size": "2048x2048", "negative_prompt": "", "num_inference_steps": 1}
    files = [picture(seed) for seed in range(10)]
    report.add(
        "guided 2048x2048 with ten references, peak GiB", peak_gib(lambda: bench.draw(files, **largest))
    )
    bench.engine.cache.clear()
    try:
        bench.task(files, resolution=2048, **largest)
    except InputError as refusal:
        print("The same at resolution 2048 is refused:", refusal)
    else:
        print("The same at resolution 2048 fits this card.")


def same_bytes(report: Report, bench: Bench) -> None:
    a, b, c = (picture(seed, 640, 480) for seed in range(3))
    jobs = [
        {"size": "512x512"},
        {"size": "96x160", "prompt": "the sea", "negative_prompt": ""},
        {"size": "608x352", "files": [a, b]},
        {"size": "256x256", "files": [b, a]},
        {"size": "256x256", "files": [c, b]},
    ]
    jobs = [job | {"resolution": 512, "num_inference_steps": 2 + index % 2} for index, job in enumerate(jobs)]
    alone = [bench.draw(**job, owner=f"alone {index}") for index, job in enumerate(jobs)]
    cached = [bench.draw(**job) for job in jobs * 2]
    batched = bench.finish(*(bench.start(**job) for job in jobs))
    changed = sum(got != wanted for got, wanted in zip(cached + batched, alone * 3, strict=True))
    mode = f"{bench.engine.provenance.precision}, {bench.engine.transformer.kernels.name} kernels"
    report.add(f"pictures of 15 changed by a batch or the cache ({mode})", changed, at_most=0)
    bench.engine.cache.clear()


@torch.inference_mode()
def peer(report: Report, bench: Bench) -> None:
    pipeline = reference_pipeline(torch.bfloat16)
    pipeline.transformer.compile_repeated_blocks(fullgraph=True)
    ends: list[float] = []

    def note(*_: object) -> dict[str, object]:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
        return {}

    pipeline(PROMPT, num_inference_steps=24, output_type="latent", callback_on_step_end=note)
    theirs, task = 1000 * (ends[-1] - ends[-17]) / 16, bench.start()
    ours = race({"inkmill_ms": stepping(bench, task)}, 1.6, 1)
    report.add(
        "1024x1024 step, over compiled diffusers",
        ours["inkmill_ms"] / theirs,
        at_most=1,
        diffusers_ms=theirs,
        **ours,
    )
    bench.engine.release(task)

    latents = torch.randn(128 * 128, 64, device="cuda")
    video = latents[:4096].T.reshape(1, 64, 1, 64, 64).bfloat16()
    sizes = {side: Size(side, side) for side in (1024, 2048)}
    decode = {
        side: partial(bench.engine.vae.decode, latents[: size.tokens], size) for side, size in sizes.items()
    }
    times = race({"diffusers_ms": lambda: pipeline.vae.decode(video), "inkmill_ms": decode[1024]}, 0.4)
    report.add(
        "VAE decode, times as fast as diffusers",
        times["diffusers_ms"] / times["inkmill_ms"],
        at_least=2,
        **times,
    )
    for side, work in decode.items():
        report.add(f"VAE decode at {side}, extra GiB", -peak_gib(lambda: None) + peak_gib(work), at_most=3)


def extras(report: Report, bench: Bench) -> None:
    """What previews, a rank-32 LoRA on every layer and another job's writing each add to a step."""
    plain, adapted = bench.start(), bench.start(loras=[{"name": RandomLoras.NAME}])
    writing, one_step = bench.start(output="text", max_tokens=4096), stepping(bench, plain)
    times = race(
        {
            "plain": one_step,
            "a preview": lambda: (one_step(), bench.engine.preview(plain.samples[0])),
            "a LoRA": stepping(bench, adapted),
            "a written token": stepping(bench, writing, plain),
        }
    )
    for name, at_most in (("a preview", 1.02), ("a LoRA", 1.05), ("a written token", None)):
        report.add(
            f"a step with {name}, over one without",
            times[name] / times["plain"],
            at_most=at_most,
            ms=times[name],
        )
    report.add("ms a token, writing alone", race({"ms": stepping(bench, writing)}, 0.3, 1)["ms"])
    for task in (plain, adapted, writing):
        bench.engine.release(task)


@torch.inference_mode()
def one_rank(report: Report, bench: Bench) -> None:
    """One rank's part of a step under --gpus, with a copy on this GPU in place of each exchange."""

    class Alone(Group):
        def exchange(self, parts: torch.Tensor) -> torch.Tensor:
            return parts.contiguous().clone()

    whole = bench.engine.transformer
    latents, modulation = (
        torch.randn(128 * 128, 64, device="cuda"),
        whole.modulation(torch.ones(1, device="cuda"))[0],
    )
    for side in (1024, 2048):
        size, steps = Size(side, side), {}
        for ranks in (2, 4, 8):
            share = ShardedTransformer.__new__(ShardedTransformer)
            vars(share).update(vars(whole), _group=Alone(0, ranks, whole.device))
            lanes = [Lane(whole.image_rotation(0, size), ())]
            steps[f"of_{ranks}_ms"] = partial(
                Stepper(share).velocities, lanes, [latents[: size.tokens]], [modulation]
            )
        times = race(steps, 0.3, 1)
        report.add(f"one rank's ms at {size}", times.pop("of_2_ms"), **times)


def fp8(report: Report, bench: Bench) -> None:
    report.add("peak GiB, fp8", peak_gib(lambda: bench.draw(num_inference_steps=2)), at_most=20)
    against_floor(report, bench, "1024x1024 step in fp8", 1.12, bench.start())
    same_bytes(report, bench)


def portable(report: Report, bench: Bench) -> None:
    against_floor(report, bench, "1024x1024 step, portable kernels", 1.15, bench.start())
    same_bytes(report, bench)


def offloaded(report: Report, bench: Bench) -> None:
    times = {}
    peak = peak_gib(lambda: times.update(job_s=seconds(bench.draw)))
    report.add("peak GiB, offloaded", peak, at_most=22, **times)


Part = Callable[[Report, Bench], None]

# Each engine's options, and the parts that run on it.
PLAN: list[tuple[dict[str, Any], list[Part]]] = [
    (
        {},
        [whole_jobs, step, served, peer, extras, references, same_bytes, other_shapes, largest_job, one_rank],
    ),
    ({"precision": "fp8", "encoder_precision": "fp8"}, [fp8]),
    ({"offload": True, "memory_gib": 22}, [offloaded]),
    ({"kernels": "fused"}, [portable]),
]


def measure(choices: dict[str, Any], parts: list[Part]) -> Report:
    bench = Bench(loras=RandomLoras(), **choices)
    bench.engine.warm_up()
    report = Report(f"{bench.engine.provenance.device}, torch {torch.__version__}")
    for part in parts:
        part(report, bench)
        free_memory()
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [part.__name__ for _, parts in PLAN for part in parts]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path, help="an SVG of the 1024x1024 step times")
    arguments, reports = parser.parse_args(), []
    # A process for each engine, so that its peak memory holds nothing that another left behind.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for choices, parts in PLAN:
            if chosen := [part for part in parts if part.__name__ in arguments.only]:
                reports.append(pool.submit(measure, choices, chosen).result())
    report = Report(reports[0].hardware, dict(item for each in reports for item in each.figures.items()))
    if arguments.chart:
        arguments.chart.write_text(draw_chart(report))
    return report.finish(arguments.json)


if __name__ == "__main__":
    sys.exit(main())
