"""The service's cost on top of the engine's: `inkmill up` on a full-size checkpoint, driven over HTTP."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.report import Report
from benchmarks.timing import seconds
from harness.full_size import PROMPT, Bench
from harness.random_checkpoint import Shape, write_configuration, write_weights
from inkmill.cli.private_service import private_service
from inkmill.worker.scheduler import next_batch
from inkmill.worker.ticket import Ticket

SHAPE = Shape()
CHECKPOINT = Path(tempfile.gettempdir()) / "inkmill-random-checkpoint"  # 33 GB, kept for the next run
SIZES = ["1024x1024", "512x512", "512x512", "768x512", "256x256", "1024x768", "512x768", "512x512"]


def write_checkpoint(device: str = "cuda") -> Path:
    if not (CHECKPOINT / "complete").exists():
        write_weights(write_configuration(CHECKPOINT, SHAPE), SHAPE, device)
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


def served(report: Report, bench: Bench) -> None:
    model = write_checkpoint()
    began = time.perf_counter()
    with private_service("--model", str(model)) as client:
        report.add("seconds from the command to a ready worker", time.perf_counter() - began)
        stored, downloaded, steps = [], [], []
        for index in range(3):
            began = time.perf_counter()
            job = client.generate({"prompt": f"{PROMPT} {'y' * index}"})
            stored.append(time.perf_counter() - began)
            client.download(job.output[0])
            downloaded.append(time.perf_counter() - began)
            if index:
                task = bench.start()
                steps.append(seconds(lambda task=task: bench.denoise(task)))
                bench.engine.release(task)
        total, stepping = statistics.mean(stored[1:]), statistics.mean(steps)
        times = {"stored_s": total, "downloaded_s": statistics.mean(downloaded[1:]), "steps_s": stepping}
        report.add("POST to stored PNG, ms beyond the steps", 1000 * (total - stepping), at_most=250, **times)
        report.add("the first served job, over a later one", stored[0] / total, at_most=1.03)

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
