"""The service's cost on top of the engine's: `inkmill up` on a full-size checkpoint, driven over HTTP."""

import os
import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.report import Report
from benchmarks.timing import seconds
from harness import random_family
from harness.full_size import FAMILIES, PROMPT, Bench, configuration, picture
from harness.random_checkpoint import Shape, write_configuration, write_weights
from inkmill.cli.up.private_service import private_service
from inkmill.pipeline.diffusion.request.computed_steps import TWENTY_OF_FORTY
from inkmill.worker.native.scheduler import next_batch
from inkmill.worker.native.ticket import Ticket

SHAPE = Shape()
CHECKPOINT = Path(tempfile.gettempdir()) / "inkmill-random-checkpoint"  # 33 GB, kept for the next run
FORECAST = {"num_inference_steps": 40, "steps_computed": list(TWENTY_OF_FORTY)}
SIZES = ["1024x1024", "512x512", "512x512", "768x512", "256x256", "1024x768", "512x768", "512x512"]


def write_checkpoint(device: str = "cuda") -> Path:
    if not (CHECKPOINT / "complete").exists():
        write_weights(write_configuration(CHECKPOINT, SHAPE), SHAPE, device)
        os.sync()  # Otherwise Redis's writes to the disk would wait behind these.
        (CHECKPOINT / "complete").touch()
    return CHECKPOINT


def mixed_jobs() -> list[dict[str, Any]]:
    """Every prompt has a length of its own."""
    return [
        {
            "prompt": f"{PROMPT} {'z' * (3 * index + 1)}",
            "size": size,
            "seed": index,
            "num_inference_steps": 20,
        }
        for index, size in enumerate(SIZES * 2)
    ]


def run_bare(bench: Bench, tasks: list[Any]) -> None:
    """The worker's schedule with nothing around it: all is prepared before, and nothing is encoded after."""
    engine, entries = bench.engine, [Ticket(task) for task in tasks]
    while batch := next_batch(entries, engine.token_budget, engine.memory_bytes):
        for entry, _ in batch:
            if not entry.begun:
                entry.begun = True
                engine.start(entry.task)
        engine.step([sample for _, sample in batch])
        for entry, sample in batch:
            if sample.step == sample.steps:
                engine.finish(sample)
                engine.release(entry.task)
                entries.remove(entry)


def timed_job(client: Any, request: dict[str, Any]) -> float:
    """Seconds from the POST to the answer that says the picture is stored."""
    began = time.perf_counter()
    client.generate(request)
    return time.perf_counter() - began


def usual_time(client: Any, repeats: int = 3, **request: Any) -> float:
    """The median of some jobs, each with a prompt that the worker has not seen."""
    prompts = (f"{PROMPT} {secrets.token_hex(2)}" for _ in range(repeats))
    return statistics.median(timed_job(client, {"prompt": prompt} | request) for prompt in prompts)


def steps_time(bench: Bench, **request: Any) -> float:
    task = bench.start(**request)
    taken = seconds(lambda: bench.denoise(task))
    bench.engine.release(task)
    return taken


def served(report: Report, bench: Bench) -> None:
    model = write_checkpoint()
    began = time.perf_counter()
    with private_service("--model", str(model), ready=False) as client:
        client.generate({"prompt": PROMPT, "num_inference_steps": 8})
        report.add(
            "seconds from the command to a first picture of 8 steps", time.perf_counter() - began, at_most=12
        )
        first = usual_time(client, 1)
        total = usual_time(client, 1)
        stepping = steps_time(bench)
        beyond = 1000 * (total - stepping)
        report.add(
            "POST to stored PNG, ms beyond the steps", beyond, at_most=250, stored_s=total, steps_s=stepping
        )
        report.add("the first served job of 40 steps, divided by a later one", first / total, at_most=1.03)
        report.add("POST to stored PNG, 20 steps of 40 computed", usual_time(client, **FORECAST), at_most=2.2)
        report.add("POST to stored PNG, an edit", usual_time(client, 1, images=[picture(0)]))

        bench.engine.cache.clear()
        tasks = [bench.task(**job) for job in mixed_jobs()]
        bare = seconds(lambda: run_bare(bench, tasks))
        began = time.perf_counter()
        jobs = [client.submit(job) for job in mixed_jobs()]
        assert all(client.wait(job).status == "succeeded" for job in jobs)
        queued = time.perf_counter() - began
        report.add(
            "a full queue, share of the bare engine",
            bare / queued,
            at_least=0.97,
            bare_s=bare,
            served_s=queued,
        )


def served_int8(report: Report, bench: Bench) -> None:
    with random_service(FAMILIES[0], "--precision", "int8") as client:
        forecast = usual_time(client, **FORECAST)
        report.add("POST to stored PNG in int8, 20 steps of 40 computed", forecast, at_most=1.35)
        total = usual_time(client, 5, num_inference_steps=8)
        report.add("POST to stored PNG in int8, 8 steps", total, at_most=0.58)
    stepping = statistics.median(steps_time(bench, num_inference_steps=8) for _ in range(5))
    report.add("ms beyond the steps in that job", 1000 * (total - stepping), at_most=80, steps_s=stepping)


def served_exact_size(report: Report, *_: object) -> None:
    with random_service(FAMILIES[0]) as client:
        exact_size_costs(report, client)


def exact_size_costs(report: Report, client: Any, pairs: int = 5) -> None:
    """What cropping or scaling adds to a job that draws on the same grid, as a share of a plain job."""
    usual_time(client, 1)
    plain = usual_time(client)
    cases: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "a picture of 1000x1000": ({"size": "1000x1000"}, {"size": "1024x1024"}),
        "an edit of 1080x1350": ({"images": [picture(0, 1080, 1350)]}, {}),
        "an edit of 4.5 megapixels": ({"images": [picture(0, 2448, 1836)]}, {}),
    }
    for name, (exact, changes) in cases.items():
        on_grid = exact | changes | {"exact_size": False}
        usual_time(client, 1, **exact)  # The worker then has the reference in its cache, for both.
        added = statistics.median(
            usual_time(client, 1, **exact) - usual_time(client, 1, **on_grid) for _ in range(pairs)
        )
        share = added / plain
        report.add(f"exact size, share added by {name}", share, at_most=0.03, added_s=added, plain_s=plain)


def served_two_stream(report: Report, *_: object) -> None:
    with random_service("qwen-image") as client:
        for name, scale in {"unguided": 1, "guided": 4}.items():
            job_seconds = usual_time(client, 1, num_inference_steps=50, true_cfg_scale=scale)
            report.add(f"qwen-image, POST to stored PNG, 50 {name} steps", job_seconds)
    with random_service("qwen-image-edit") as client:
        report.add(
            "qwen-image-edit, POST to stored PNG, 40 guided steps",
            usual_time(client, 1, images=[picture(0)], num_inference_steps=40, true_cfg_scale=4),
            at_most=23,
        )


def served_short_edit(report: Report, *_: object) -> None:
    """As with a Lightning LoRA's schedule. Only the first job has timesteps that the worker has not seen."""
    with random_service("qwen-image-edit", "--precision", "int8") as client:
        files = [picture(seed) for seed in range(4)]
        lightning = {"num_inference_steps": 4, "shift": 3, "true_cfg_scale": 1}
        first, *later = (usual_time(client, 1, images=[file], **lightning) for file in files)
        name = "qwen-image-edit in int8, POST to stored PNG, 4 steps and a new reference"
        report.add(name, statistics.median(later), at_most=1.1, with_new_timesteps=first)


@contextmanager
def random_service(family: str, *flags: str) -> Iterator[Any]:
    """The worker makes its weights on the device, which spares the disk 58 GB."""
    random_family.install(configuration(family).parent / "plug-in")
    with private_service(
        "--family", random_family.NAME, "--model", str(configuration(family)), *flags
    ) as client:
        yield client
