"""Qwen3-TTS at the 1.7B size with random weights, on a GPU: one frame, and speech through the queue."""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import torch

from benchmarks.report import Report
from benchmarks.timing import gpu_and_torch
from harness import speech_checkpoint
from harness.speech_checkpoint import SENTENCE, random_engine, write_configuration, write_weights
from inkmill.cli.up.private_service import private_service
from inkmill.pipeline.kernels.pack import Places

FRAMES = 125  # ten seconds
BYTES_PER_SECOND = 48_000
JOB = {"prompt": f"{SENTENCE} {SENTENCE} {SENTENCE}", "max_new_tokens": FRAMES + 1}


def start(engine, seed):
    task = engine.prepare(JOB | {"seed": seed}, [], owner="owner", indexes=[0])
    engine.start(task)
    return task.speech


def speak(engine, speeches, late=()):
    """The median milliseconds of a step. One of the `late` seeds joins at each step."""
    times = []
    late = list(late)
    while batch := [speech for speech in speeches if not speech.ended]:
        began = time.perf_counter()
        engine.step(batch)
        times.append(1000 * (time.perf_counter() - began))
        if late:
            speeches.append(start(engine, late.pop()))
    return statistics.median(times)


def floor_ms(tensors, groups):
    """The bytes of the weights that one frame reads, divided by the bandwidth that a large copy reaches."""
    passes = {"talker.model.layers": 1, "codec_head": 1, "predictor.model.layers": groups - 1, "lm_head": 1}
    read = sum(
        count * each.nbytes
        for part, count in passes.items()
        for name, each in tensors[""].items()
        if part in name
    )
    read += sum(each.nbytes for name, each in tensors["speech_tokenizer"].items() if "quantizer" not in name)
    source = torch.empty(2**31, dtype=torch.uint8, device="cuda")
    target = source.clone()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(10):
        target.copy_(source)
    torch.cuda.synchronize()
    bandwidth = 10 * 2 * source.nbytes / (time.perf_counter() - began)
    return 1000 * read / bandwidth, {"weights_gb": read / 1e9, "bandwidth_tb_s": bandwidth / 1e12}


@torch.inference_mode()
def accuracy(report, engine, exact):
    """How far each stage is from fp32, given the same input. Plain torch in bf16 is about 0.025 away."""
    codes = torch.randint(2048, (1, 32, 16), device="cuda")
    rows = torch.randint(2048, (1, 128, 16), device="cuda")  # as many as a prompt is read in
    results = []
    for frames in (engine.frames, exact.frames):
        talker, vocoder = frames.talker, frames.vocoder
        hidden = talker.stack(talker.codebooks(rows) / 4, Places.of([talker.stack.new_cache(128)], [0]))
        history = hidden.new_zeros(1, vocoder.history_size)
        results.append((hidden.float(), vocoder(codes, Places.of([vocoder.new_cache()], [0]), history)[0]))
    for stage, ours, theirs in zip(("talker", "vocoder"), *results, strict=True):
        report.add(f"the {stage}'s error against fp32", float((ours - theirs).norm() / theirs.norm()))


def frames(report, engine, tensors, profile):
    began = time.perf_counter()
    engine.warm_up()
    report.add("seconds to warm up", time.perf_counter() - began)
    alone = start(engine, 0)
    floor, facts = floor_ms(tensors, engine.config.talker.num_code_groups)
    report.add("a frame alone, ms", speak(engine, [alone]), floor_ms=floor, **facts)
    for size in (8, 32):
        report.add(
            f"a frame of {size} streams, ms", speak(engine, [start(engine, seed) for seed in range(size)])
        )
    crowd = [start(engine, 0)]
    speak(engine, crowd, late=range(1, 30))
    report.add(
        "the same bytes alone and in a changing batch", crowd[0].encode() == alone.encode(), at_least=1
    )
    report.add(
        "reading a prompt, ms", statistics.median(1000 * start(engine, 0).gpu_seconds for _ in range(5))
    )
    if profile:
        speech = start(engine, 0)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            engine.step([speech])
        for row in sorted(profiler.key_averages(), key=lambda row: -row.device_time_total)[:8]:
            print(f"{row.device_time_total:8.0f} us in {row.count:4} launches of {row.key[:70]}")


async def listen(url, seed, delay=0.0):
    """The ms to the first audio, how many times as fast as it plays it came, and its longest stall in ms."""
    await asyncio.sleep(delay)
    body = {"input": JOB["prompt"], "max_new_tokens": FRAMES + 1, "seed": seed, "response_format": "pcm"}
    arrivals = []
    received = 0
    async with httpx.AsyncClient(timeout=60, verify=False, trust_env=False) as http:
        began = time.perf_counter()
        async with http.stream("POST", f"{url}/v1/audio/speech", json=body) as reply:
            async for chunk in reply.raise_for_status().aiter_raw():
                arrivals.append((time.perf_counter() - began, received / BYTES_PER_SECOND))
                received += len(chunk)
    assert received == FRAMES * 1920 * 2, received
    first = arrivals[0][0]
    stall = max(at - first - playable for at, playable in arrivals)
    return 1000 * first, received / BYTES_PER_SECOND / arrivals[-1][0], 1000 * stall


async def served(report, url, requests):
    await listen(url, 0)
    first, speed, _ = np.median([await listen(url, seed) for seed in range(5)], axis=0)
    report.add("POST to first audio alone, ms", first, at_most=60)
    report.add("times as fast as it plays, alone", speed, at_least=15)
    chance = random.Random(0)
    delays = np.cumsum([chance.expovariate(10) for _ in range(requests)])
    heard = await asyncio.gather(*(listen(url, seed, delay) for seed, delay in enumerate(delays)))
    firsts, speeds, stalls = np.array(heard).T
    details = {"median_ms": np.median(firsts), "slowest_speed": speeds.min(), "requests": requests}
    report.add(
        "first audio at 10 requests a second, p95 ms", np.percentile(firsts, 95), at_most=100, **details
    )
    report.add("streams that fell behind their playing", int((stalls > 0).sum()), at_most=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["frames", "served"], help="any of frames, accuracy and served"
    )
    parser.add_argument("--kernels", choices=["hopper", "fused"])
    parser.add_argument("--profile", action="store_true", help="list the kernels of one frame")
    parser.add_argument("--requests", type=int, default=80, help="which arrive at random, ten a second")
    parser.add_argument("--small", action="store_true", help="try `served` on a CPU, with a tiny checkpoint")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = "cpu" if args.small else "cuda"
    report = Report("a CPU" if args.small else gpu_and_torch())
    with tempfile.TemporaryDirectory() as scratch:
        size = speech_checkpoint.SMALL | {"codes": 2048} if args.small else speech_checkpoint.PUBLISHED
        folder = write_configuration(Path(scratch, "speech"), "custom_voice", size)
        engine, tensors = random_engine(folder, endless=True, device=device, kernels=args.kernels)
        if "frames" in args.parts:
            frames(report, engine, tensors, args.profile)
        if "accuracy" in args.parts:
            exact, _ = random_engine(folder, endless=True, device=device, precision="fp32")
            accuracy(report, engine, exact)
        if "served" in args.parts:
            write_weights(folder, tensors)
            os.sync()  # Otherwise Redis's writes to the disk would wait behind these.
            flags = [f"--kernels={args.kernels}"] if args.kernels else []
            with private_service("--family=qwen3-tts", f"--model={folder}", *flags) as client:
                asyncio.run(served(report, client._flows.url, args.requests))
    return report.finish(args.json)


if __name__ == "__main__":
    sys.exit(main())
