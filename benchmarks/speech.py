"""Qwen3-TTS at the 1.7B size with random weights, on a GPU: one frame, and speech through the queue."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import listeners
from benchmarks.listeners import JOB, SECONDS
from benchmarks.report import Report
from benchmarks.timing import gpu_and_torch
from harness import speech_checkpoint
from harness.speech_checkpoint import SENTENCE, random_engine, write_configuration, write_weights
from inkmill.pipeline.audio.recordings import RATE
from inkmill.pipeline.kernels.pack import Places


def start(engine, seed):
    task = engine.prepare(JOB | {"seed": seed, "output_format": "pcm"}, [], owner="owner", indexes=[0])
    engine.start(task)
    return task.speech


def speak(engine, speeches, late=(), at_once=1):
    """The median milliseconds of a step. `at_once` of the `late` seeds join at each step."""
    times = []
    late = list(late)
    while batch := [speech for speech in speeches if not speech.ended]:
        began = time.perf_counter()
        engine.step(batch)
        times.append(1000 * (time.perf_counter() - began))
        speeches += [start(engine, seed) for seed in late[:at_once]]
        del late[:at_once]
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
    """How far each stage is from fp32, in the prompt's last keys and values, and in the sound."""
    speeches = [start(each, 0) for each in (engine, exact)]
    rows = len(speeches[0].utterance.unread.ids)
    caches = [speech.utterance.past[0][:rows] for speech in speeches]
    exact.step(speeches[1:])
    speak(engine, speeches[:1])
    codes = torch.tensor([speeches[0].codes[:32]], device="cuda")
    vocoder = exact.frames.vocoder
    history = torch.zeros(1, vocoder.history_size, device="cuda")
    sound = vocoder(codes, Places.of([vocoder.new_cache()], [0]), history)[0][0].clip(-1, 1)
    heard = np.frombuffer(speeches[0].encode().data, "<i2")[: len(sound)] / 32767
    pairs = {
        "talker": [cache[:, -1].float() for cache in caches],
        "vocoder": [torch.tensor(heard), sound.cpu()],
    }
    for stage, (ours, theirs) in pairs.items():
        report.add(
            f"the {stage}'s error against fp32", float((ours - theirs).norm() / theirs.norm()), at_most=0.05
        )


def frames(report, engine, tensors, profile):
    alone = start(engine, 0)
    floor, facts = floor_ms(tensors, engine.config.talker.num_code_groups)
    report.add("a frame alone, ms", speak(engine, [alone]), floor_ms=floor, **facts)
    speeds = []
    for size in (8, 64, 512):
        if size <= engine.token_budget:
            began = time.perf_counter()
            frame_ms = speak(engine, [start(engine, seed) for seed in range(size)])
            speeds.append(size * SECONDS / (time.perf_counter() - began))
            report.add(f"a frame of {size} streams, ms", frame_ms, seconds_a_second=speeds[-1])
    report.add("the engine's seconds of speech a second", max(speeds), at_least=1000, streams=engine.streams)
    crowd = [start(engine, 0)]
    speak(engine, crowd, late=[*range(1, 499), 0], at_once=5)
    same = crowd[0].encode() == alone.encode() == crowd[-1].encode()
    report.add("the same bytes alone and in a batch that grows to 500", same, at_least=1)
    for size in profile:
        list_kernels(engine, size)


def cloned(report, engine):
    """A cloned voice alone, and then in a batch that others join, and leave with a frame still queued."""

    def begin(seed):
        job = JOB | {"seed": seed, "output_format": "pcm", "ref_audio": "file", "ref_text": SENTENCE}
        with patch("inkmill.pipeline.families.qwen3_tts.task.decode_recording", return_value=recording):
            task = engine.prepare(job, [b"a recording"], owner="owner", indexes=[0])
        engine.start(task)
        return task

    recording = np.random.default_rng(0).uniform(-0.5, 0.5, 10 * RATE).astype(np.float32)
    engine.warm_up()
    began = time.perf_counter()
    alone = begin(0).speech
    engine.step([alone])
    report.add("from a new recording of 10 s to a first frame, ms", 1000 * (time.perf_counter() - began))
    speak(engine, [alone])
    staying = []
    passing = []
    for seed in range(1, 41):
        if len(passing) == 3:
            engine.release(passing.pop(0))
        staying.append(begin(0).speech)
        passing.append(begin(seed))
        engine.step([*staying, *(task.speech for task in passing)])
    speak(engine, staying)
    wanted = alone.encode()
    report.add(
        "cloned speeches that differ in a batch", sum(each.encode() != wanted for each in staying), at_most=0
    )


def list_kernels(engine, size):
    """Of a step halfway through. Kernels overlap, so each counts from the end of the one before."""
    speeches = [start(engine, seed) for seed in range(size)]
    for _ in range(60):
        engine.step(speeches)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        engine.step(speeches)
        torch.cuda.synchronize()
    kernels = [each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    times = defaultdict(list)
    ended = 0
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        times[kernel.name].append(kernel.time_range.end - max(ended, kernel.time_range.start))
        ended = kernel.time_range.end
    print(f"A frame of {size} streams:")
    for name in sorted(times, key=lambda name: -sum(times[name]))[:10]:
        print(f"{sum(times[name]):8.0f} us in {len(times[name]):4} launches of {name[:70]}")


def served(report, service, args):
    heard_alone = listeners.alone(report, service)
    listeners.steady(report, service, args.rate, args.seconds // 2)
    digests = listeners.crowd(report, service, args.clients, args.seconds, heard_alone)
    if "killed" in args.parts:
        listeners.killed(report, service, args.clients, digests)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["frames", "served"], help="frames, accuracy, cloned, served or killed"
    )
    parser.add_argument("--kernels", choices=["hopper", "fused"])
    parser.add_argument(
        "--profile", type=int, nargs="+", default=[], help="list the kernels of these batches"
    )
    parser.add_argument("--rate", type=int, default=50, help="requests a second, which arrive at random")
    parser.add_argument("--clients", type=int, default=512)
    parser.add_argument("--seconds", type=int, default=20, help="for which the clients keep asking")
    parser.add_argument("--apis", type=int, default=5, help="processes, and as many of clients")
    parser.add_argument("--small", action="store_true", help="try `served` on a CPU, with a tiny checkpoint")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = "cpu" if args.small else "cuda"
    report = Report("a CPU" if args.small else gpu_and_torch())
    with tempfile.TemporaryDirectory() as scratch:
        size = speech_checkpoint.SMALL | {"codes": 2048} if args.small else speech_checkpoint.PUBLISHED
        folder = write_configuration(Path(scratch, "speech"), "custom_voice", size)
        engine, tensors = random_engine(folder, endless=True, device=device, kernels=args.kernels)
        if {"frames", "accuracy"} & set(args.parts):
            began = time.perf_counter()
            engine.warm_up()
            report.add("seconds to warm up", time.perf_counter() - began)
        if "frames" in args.parts:
            frames(report, engine, tensors, args.profile)
        if "accuracy" in args.parts:
            exact, _ = random_engine(folder, endless=True, device=device, precision="fp32")
            accuracy(report, engine, exact)
            del exact
        if "cloned" in args.parts:
            base = write_configuration(Path(scratch, "base"), "base", size)
            cloned(
                report, random_engine(base, endless=True, keep=False, device=device, kernels=args.kernels)[0]
            )
        if {"served", "killed"} & set(args.parts):
            write_weights(folder, tensors)
            del engine, tensors
            torch.cuda.empty_cache()
            os.sync()  # Otherwise Redis's writes to the disk would wait behind these.
            flags = [f"--kernels={args.kernels}"] if args.kernels else []
            with ExitStack() as stack:
                model = ["--family=qwen3-tts", f"--model={folder}"]
                service = listeners.Service(stack, Path(scratch, "data"), args.apis, model, flags)
                served(report, service, args)
    return report.finish(args.json)


if __name__ == "__main__":
    sys.exit(main())
