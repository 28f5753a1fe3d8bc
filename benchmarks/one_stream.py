"""The parts of `benchmarks.engine` that time Qwen-Image-2.1 in this process."""

import copy
import os
import statistics
import subprocess
import sys
from functools import partial

import torch

from benchmarks.floor import floor_step
from benchmarks.report import Report
from benchmarks.timing import diffusers_step_ms, peak_gib, race, seconds, stepping
from harness.full_size import PROMPT, Bench, picture, reference_pipeline
from harness.random_checkpoint import RandomLoras
from inkmill.pipeline.diffusion.task import ImageTask
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.pack import Lane
from inkmill.pipeline.networks.dit.sharding import ProcessGroup, ShardedBlocks
from inkmill.pipeline.pictures.sizes import Size


def against_floor(report: Report, bench: Bench, name: str, at_most: float, *tasks: ImageTask) -> None:
    """In either eight-bit format, the floor is that of fp8, which is the fastest that the libraries have."""
    lanes = [branch.lane for task in tasks for branch in task.recipe.branches]
    shapes = [(lane.rows, sum(part.tokens for part in lane.prefix)) for lane in lanes]
    floor = floor_step(
        bench.model.architecture.transformer, shapes, bench.engine.provenance.precision != "bf16"
    )
    times = race({"floor_ms": floor, "inkmill_ms": stepping(bench, *tasks)})
    report.add(
        f"{name}, divided by its floor", times["inkmill_ms"] / times["floor_ms"], at_most=at_most, **times
    )
    for task in tasks:
        bench.engine.release(task)


def whole_jobs(report: Report, bench: Bench) -> None:
    first, later = (
        seconds(lambda prompt=prompt: bench.draw(prompt=prompt)) for prompt in (PROMPT, f"{PROMPT}, again")
    )
    report.add(
        "the first job, divided by a later one", first / later, at_most=1.03, first_s=first, later_s=later
    )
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
            f"admission with {count} known, divided by the first",
            known / first,
            at_most=at_most,
            first_ms=first,
            known_ms=known,
        )


def largest_job(report: Report, bench: Bench) -> None:
    bench.engine.cache.clear()
    largest = {"size": "2048x2048", "true_cfg_scale": 4, "num_inference_steps": 1}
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
        {"size": "96x160", "prompt": "the sea", "true_cfg_scale": 4},
        {"size": "608x352", "files": [a, b]},
        {"size": "256x256", "files": [b, a]},
        {"size": "256x256", "files": [c, b]},
    ]
    if 0 not in bench.model.architecture.references:
        jobs = [{"files": [c]} | job for job in jobs]
    schedules = [{"num_inference_steps": 2}, {"num_inference_steps": 4, "steps_computed": [0, 1, 3]}]
    usual = {"resolution": 512, "true_cfg_scale": 1}
    jobs = [usual | job | schedules[index % 2] for index, job in enumerate(jobs)]
    alone = [bench.draw(**job, owner=f"alone {index}") for index, job in enumerate(jobs)]
    cached = [bench.draw(**job) for job in jobs * 2]
    batched = bench.finish(*(bench.start(**job) for job in jobs))
    changed = sum(got != wanted for got, wanted in zip(cached + batched, alone * 3, strict=True))
    kernels = bench.engine.denoiser.loader.kernels.name
    mode = f"{bench.model.family}, {bench.engine.provenance.precision}, {kernels} kernels"
    report.add(f"pictures of 15 changed by a batch or the cache ({mode})", changed, at_most=0)
    bench.engine.cache.clear()


@torch.inference_mode()
def peer(report: Report, bench: Bench) -> None:
    pipeline = reference_pipeline(torch.bfloat16)
    pipeline.transformer.compile_repeated_blocks(fullgraph=True)
    theirs = diffusers_step_ms(partial(pipeline, PROMPT))
    task = bench.start()
    ours = race({"inkmill_ms": stepping(bench, task)}, 1.6, 1)
    report.add(
        "1024x1024 step, divided by compiled diffusers",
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
        side: partial(bench.engine.denoiser.vae.decode, latents[: size.tokens], size)
        for side, size in sizes.items()
    }
    compiled = torch.compile(pipeline.vae.decode)
    entrants = {"eager_ms": partial(pipeline.vae.decode, video), "compiled_ms": partial(compiled, video)}
    times = race(entrants | {"inkmill_ms": decode[1024]}, 0.3)
    ours = times["inkmill_ms"]
    report.add("VAE decode, times as fast as eager diffusers", times["eager_ms"] / ours, at_least=2, **times)
    report.add("VAE decode, times as fast as compiled diffusers", times["compiled_ms"] / ours, at_least=1)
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
            f"a step with {name}, divided by one without",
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

    class Alone(ProcessGroup):
        def exchange(self, parts: torch.Tensor) -> torch.Tensor:
            return parts.contiguous().clone()

    whole = bench.engine.denoiser.transformer
    latents = torch.randn(128 * 128, 64, device="cuda")
    modulation = whole.modulation(torch.ones(1, device="cuda"))[0]
    for side in (1024, 2048):
        size = Size(side, side)
        steps = {}
        for ranks in (2, 4, 8):
            share = copy.copy(whole)
            share.blocks = ShardedBlocks(whole.blocks.layers, whole.kernels, Alone(0, ranks, latents.device))
            share._steps = Graphs(whole.kernels, share._step)  # Ranks replay no graphs.
            lanes = [Lane(whole.positions.image(0, size.grid))]
            steps[f"of_{ranks}_ms"] = partial(share.advance, lanes, [latents[: size.tokens]], [modulation])
        times = race(steps, 0.3, 1)
        report.add(f"one rank's ms at {size}", times.pop("of_2_ms"), **times)


def fp8(report: Report, bench: Bench) -> None:
    report.add("peak GiB, fp8", peak_gib(lambda: bench.draw(num_inference_steps=2)), at_most=20)
    against_floor(report, bench, "1024x1024 step in fp8", 1.12, bench.start())
    same_bytes(report, bench)


def int8(report: Report, bench: Bench) -> None:
    report.add("peak GiB, int8", peak_gib(lambda: bench.draw(num_inference_steps=2)), at_most=20)
    against_floor(report, bench, "1024x1024 step in int8", 0.99, bench.start())
    plain = bench.start()
    adapted = bench.start(loras=[{"name": RandomLoras.NAME}])
    times = race({"plain_ms": stepping(bench, plain), "adapted_ms": stepping(bench, adapted)}, 0.4)
    report.add(
        "an int8 step with a LoRA, divided by one without", times["adapted_ms"] / times["plain_ms"], **times
    )
    for task in (plain, adapted):
        bench.engine.release(task)
    same_bytes(report, bench)


def portable_int8(report: Report, bench: Bench) -> None:
    """`bench` has the portable kernels in bf16."""
    rounded = Bench(kernels="fused", precision="int8")
    tasks = {each: each.start() for each in (bench, rounded)}
    times = race(
        {f"{each.engine.provenance.precision}_ms": stepping(each, task) for each, task in tasks.items()}
    )
    report.add(
        "an int8 step, divided by a bf16 one, portable kernels",
        times["int8_ms"] / times["bf16_ms"],
        at_most=0.78,
        **times,
    )
    for each, task in tasks.items():
        each.engine.release(task)
    same_bytes(report, rounded)


_EARLIER = """
import sys, torch
from benchmarks.engine import stepping
from benchmarks.full_size import Bench
bench = Bench()
one_step = stepping(bench, bench.start())
for _ in sys.stdin:
    for _ in range(8):
        one_step()
    torch.cuda.synchronize()
    print(flush=True)
"""


def earlier_release(report: Report, bench: Bench) -> None:
    """Take turns with the first release's engine, if INKMILL_BASELINE names a checkout of it."""
    checkout = os.environ.get("INKMILL_BASELINE")
    if not checkout:
        return
    task = bench.start()
    one_step = stepping(bench, task)
    paths = os.pathsep.join([f"{checkout}/.typing", os.environ.get("PYTHONPATH", "")])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    environment = os.environ | {"PYTHONPATH": paths}
    with subprocess.Popen(
        [sys.executable, "-c", _EARLIER], cwd=checkout, env=environment, **pipes
    ) as earlier:

        def theirs() -> None:
            print(file=earlier.stdin)
            assert earlier.stdout.readline()

        times = race({"earlier_ms": theirs, "inkmill_ms": lambda: [one_step() for _ in range(8)]}, rounds=5)
    bench.engine.release(task)
    times = {name: ms / 8 for name, ms in times.items()}
    report.add(
        "1024x1024 step, divided by the first release's",
        times["inkmill_ms"] / times["earlier_ms"],
        at_most=1,
        **times,
    )


def portable(report: Report, bench: Bench) -> None:
    against_floor(report, bench, "1024x1024 step, portable kernels", 1.15, bench.start())
    same_bytes(report, bench)


def offloaded(report: Report, bench: Bench) -> None:
    times = {}
    peak = peak_gib(lambda: times.update(job_s=seconds(bench.draw)))
    report.add("peak GiB, offloaded", peak, at_most=22, **times)
