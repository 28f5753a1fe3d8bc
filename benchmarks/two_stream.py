"""The parts of `benchmarks.engine` that time Qwen-Image and Qwen-Image-Edit in this process."""

import io
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.floor import floor_pass
from benchmarks.one_stream import same_bytes
from benchmarks.report import Report
from benchmarks.timing import diffusers_step_ms, peak_gib, race, seconds, stepping
from harness.full_size import Bench, picture, reference_pipeline
from harness.random_checkpoint import RandomLoras
from inkmill.cli.checks.parity import draw_with_diffusers

_TEXT_ROWS = {"qwen-image": 32, "qwen-image-edit": 224}
OTHER_ADAPTERS = {
    "thin-lokr": "a LoKr of factor 8 and rank 8",
    "lokr": "a full-rank LoKr of factor 8",
    "loha": "a LoHa of rank 16",
    "wide-loha": "a LoHa of rank 32",
}


def usual_job(bench: Bench) -> dict[str, Any]:
    """Unguided, so that a step is one pass, at 1024x1024 and with the usual rows of text.

    The edit model has one reference.
    """
    files = [picture(0)] if 0 not in bench.model.architecture.references else []
    if bench.model.family not in _TEXT_ROWS:
        return {"files": files}
    task = bench.start(files, prompt="kite", num_inference_steps=1)
    rows = task.recipe.branches[0].contexts[-1].lane.rows
    bench.engine.release(task)
    prompt = "kite" + " kite" * (_TEXT_ROWS[bench.model.family] - rows)
    return {"files": files, "prompt": prompt, "true_cfg_scale": 1}


def one_pass(report: Report, bench: Bench) -> None:
    family = bench.model.family
    job = usual_job(bench)
    bench.engine.cache.clear()
    peak = peak_gib(lambda: bench.finish(_stepped_once(bench, job)))
    report.add(f"{family}, peak GiB of a guided job", peak, at_most=48)

    task = bench.start(**job)
    *references, text = (context.lane.rows for context in task.recipe.branches[0].contexts)
    floor = floor_pass(bench.model.architecture.transformer, 4096 + sum(references), text)
    times = race({"floor_ms": floor, "inkmill_ms": stepping(bench, task)})
    ratio = times["inkmill_ms"] / times["floor_ms"]
    report.add(f"{family}, one pass, divided by its floor", ratio, at_most=1.05, text_rows=text, **times)
    bench.engine.release(task)

    bench.engine.cache.clear()
    task = bench.task(**job, num_inference_steps=50)
    report.add(
        f"{family}, ms to start a job whose 50 timesteps are new",
        1000 * seconds(partial(bench.engine.start, task)),
    )
    bench.engine.release(task)
    if job["files"]:
        same_bytes(report, bench)


def _stepped_once(bench: Bench, job: dict[str, Any]) -> Any:
    """A guided job of 50 steps holds all its modulation from the start, so the steps between add nothing."""
    task = bench.start(**job | {"true_cfg_scale": 4}, num_inference_steps=50)
    task.samples[0].step = task.samples[0].steps - 2
    return task


@torch.inference_mode()
def two_stream_peer(report: Report, bench: Bench) -> None:
    family = bench.model.family
    job = usual_job(bench)
    pipeline = reference_pipeline(torch.bfloat16, family)
    pipeline.transformer.compile_repeated_blocks(fullgraph=True)
    images = {"image": [Image.open(io.BytesIO(data)) for data in job["files"]]} if job["files"] else {}
    draw = partial(draw_with_diffusers, pipeline, 1024, prompt=job["prompt"], **images)
    theirs = diffusers_step_ms(draw, steps=6)
    task = bench.start(**job)
    ours = race({"inkmill_ms": stepping(bench, task)}, 1.6, 1)
    bench.engine.release(task)
    ratio = ours["inkmill_ms"] / theirs
    report.add(
        f"{family}, one pass, divided by compiled diffusers", ratio, at_most=1, diffusers_ms=theirs, **ours
    )


def lightning(report: Report, bench: Bench) -> None:
    """A LoRA of rank 64 on the attention and the MLP of both streams, as Lightning's is."""
    job = usual_job(bench)
    plain = bench.start(**job)
    adapted = bench.start(**job, loras=[{"name": RandomLoras.NAME}])
    times = race({"plain_ms": stepping(bench, plain), "adapted_ms": stepping(bench, adapted)}, 0.4)
    ratio = times["adapted_ms"] / times["plain_ms"]
    report.add(f"{bench.model.family}, a pass with a LoRA, divided by one without", ratio, **times)
    for task in (plain, adapted):
        bench.engine.release(task)


def other_adapters(report: Report, bench: Bench) -> None:
    """LoKr and LoHa on the layers of `lightning`, and then a variation and an extension."""
    family = bench.model.family
    job = usual_job(bench)
    photo = picture(0)
    short = job | {"init_image": photo, "num_inference_steps": 8}
    for name, fields in (("variation", {"strength": 0.5}), ("extension to 4:5", {"extend": "4:5"})):
        drawn: list[bytes] = []
        taken = seconds(lambda fields=fields, drawn=drawn: drawn.append(bench.draw(**short | fields)))
        report.add(f"{family}, s for a first {name} of 8 steps", taken)
    kept = _pixels(drawn[0])[128:-128] != _pixels(photo)
    report.add(f"{family}, values that extending changed in the original", int(kept.sum()), at_most=0)

    for name, kind in {RandomLoras.NAME: "a LoRA of rank 64", **OTHER_ADAPTERS}.items():
        plain = bench.start(**job)
        adapted = bench.start(**job, loras=[{"name": name}])
        gib = adapted.recipe.adapter.nbytes / 2**30
        times = race({"plain_ms": stepping(bench, plain), "adapted_ms": stepping(bench, adapted)}, 0.4)
        ratio = times["adapted_ms"] / times["plain_ms"]
        report.add(f"{family}, a pass with {kind}, divided by one with no adapter", ratio, gib=gib, **times)
        for task in (plain, adapted):
            bench.engine.release(task)

    # A LoKr of low rank can take either path, so the two check each other on this device's kernels.
    thin = [{"name": "thin-lokr", "scale": 10}]
    full = [*thin, {"name": "lokr", "scale": 0}]
    none, thin, full = (_first_velocity(bench, job | {"loras": loras}) for loras in ([], thin, full))
    error = float((full - thin).norm() / (thin - none).norm())
    report.add(f"{family}, a LoKr's two paths apart, divided by its effect", error, at_most=0.5)


def _first_velocity(bench: Bench, job: dict[str, Any]) -> torch.Tensor:
    task = bench.start(**job, num_inference_steps=2)
    bench.engine.step(task.samples)
    velocity = task.samples[0].velocity
    bench.engine.release(task)
    return velocity


def _pixels(file: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGBA"))


def small_card(report: Report, bench: Bench) -> None:
    """The same 20 unguided steps for every family."""
    job = usual_job(bench)
    bench.draw(**job | {"prompt": "first"}, num_inference_steps=20, steps_computed=[0], owner="another")
    times = {}
    peak = peak_gib(lambda: times.update(job_s=seconds(lambda: bench.draw(**job, num_inference_steps=20))))
    report.add(f"{bench.model.family} in int8 under --memory-gib 22, peak GiB", peak, at_most=22, **times)
