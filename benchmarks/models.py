"""Qwen-Image, Edit and Qwen3-TTS in one worker, at full size with random weights, on a GPU."""

import argparse
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import torch

from benchmarks.report import Report
from harness import full_size, random_family, random_qwen_image, speech_checkpoint
from harness.cluster import Cluster
from harness.waiting import until

CARDS = {"80": {}, "22": {"precision": "int8", "offload": True, "memory_gib": 22}}
SPEECH = {"max_new_tokens": 63, "voice": "eric", "width": None, "height": None, "num_inference_steps": None}
SENTENCE = "The kite rose over the sea, and the children ran after it along the sand."
PCM_BYTES_PER_SECOND = 48_000
LONG_STEPS = 70
SAMPLE = 7  # of a picture model's jobs, which are timed on its own worker and stand for all


def bandwidth():
    host = torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    began = time.perf_counter()
    device.copy_(host)
    return len(host) / (time.perf_counter() - began)


def story(cluster, number, pages, picture):
    """Each request, with its job."""
    told = []
    for page in range(pages):
        fields = {"prompt": f"page {page} of story {number}", "seed": page} | picture
        draw = {"model": "draw"} | fields
        drawn = cluster.submit(**draw)
        edit = {"model": "edit", "images": [f"job:{drawn['id']}"]} | fields
        speech = {"model": "speech", "prompt": SENTENCE, "seed": page} | SPEECH
        told += [(draw, drawn), (edit, cluster.submit(**edit)), (speech, cluster.submit(**speech))]
    return told


def stories(cluster, count, pages, picture):
    began = time.monotonic()
    with ThreadPoolExecutor(count) as pool:
        told = list(pool.map(lambda number: story(cluster, number, pages, picture), range(count)))
    done = [(request, cluster.finish(job, seconds=150)) for each in told for request, job in each]
    return time.monotonic() - began, done


def digests(jobs):
    return [job["output"][0]["sha256"] for job in jobs]


def on_its_own(cluster, name, settings, requests):
    """The seconds that each of these adds on a worker with this model alone, and their jobs."""
    worker = cluster.start_worker(models=None, model_name=name, **settings)
    submitted = [cluster.submit(**request) for request in requests]
    jobs = [cluster.finish(job) for job in submitted]
    worker.terminate()
    worker.wait()
    ends = sorted(datetime.fromisoformat(job["finished_at"]) for job in jobs)
    began = datetime.fromisoformat(jobs[0]["started_at"]) if name == "speech" else ends[0]
    timed = len(jobs) - (name != "speech")  # Speeches run together. The first picture only warms the caches.
    return (ends[-1] - began).total_seconds() / timed, jobs


def listen(cluster, seed):
    """The wait for the first audio, and the longest that playing would have stalled."""
    body = {"model": "speech", "input": SENTENCE, "voice": "eric", "seed": seed, "max_new_tokens": 63}
    began = time.monotonic()
    with cluster.http.stream("POST", "/v1/audio/speech", json=body | {"response_format": "pcm"}) as reply:
        arrivals = [(time.monotonic(), len(chunk)) for chunk in reply.raise_for_status().iter_raw()]
    times, sizes = np.array(arrivals).T
    return times[0] - began, max(times - times[0] - (sizes.cumsum() - sizes) / PCM_BYTES_PER_SECOND)


def beside_a_picture(report, cluster, worker, picture):
    """The first listener brings the speech model back, if it has left. The others come at random moments."""
    job = cluster.submit(model="draw", **picture | {"num_inference_steps": LONG_STEPS})
    cluster.until_step(job, 2)
    listen(cluster, 0)
    switches = worker.events("Switched")
    chance = random.Random(0)
    heard = []
    for seed in range(8):
        time.sleep(chance.uniform(0, 0.2))
        heard.append(listen(cluster, seed))
    together = cluster.get(job)["status"] == "running" and worker.events("Switched") == switches
    report.add("the picture and speech were both resident throughout", int(together), at_least=1)
    step = cluster.finish(job)["gpu_seconds"] / LONG_STEPS
    firsts = [first for first, _ in heard]
    details = {"median": np.median(firsts), "step": step}
    report.add("the slowest first audio beside a picture, s", max(firsts), at_most=step + 0.1, **details)
    report.add("streams that fall behind", sum(int(stall > 0) for _, stall in heard), at_most=0)


def measure(report, cluster, args, sources, picture):
    link = 1e9 if args.small else bandwidth()
    torch.cuda.empty_cache()
    worker = cluster.run("worker", **CARDS[args.card])
    until(lambda: worker.events("Ready") or worker.exit_code is not None, 400)
    print(worker.log, flush=True)
    _, firsts = stories(cluster, 1, 1, picture)
    if args.card == "80":
        beside_a_picture(report, cluster, worker, picture)
    seconds, done = stories(cluster, args.stories, args.pages, picture)
    jobs = [job for _, job in done]
    changed = digests(job for _, job in firsts) != digests(jobs[:3])
    report.add("outputs that changed after switches", int(changed), at_most=0)
    busy = sum(job["gpu_seconds"] for job in jobs)
    report.add("stories, s", seconds, jobs=len(jobs), gpu_seconds=busy)
    switches = worker.events("Switched")
    for each in switches:
        print(f"A switch to {each['model']}: {each['bytes'] / 1e9:.1f} GB in {each['seconds']:.3f} s")
    if switches:
        worst = max(switches, key=lambda each: each["seconds"] - 1.3 * each["bytes"] / link)
        bound = 1.3 * worst["bytes"] / link + 0.1
        report.add(
            "the worst switch, s",
            worst["seconds"],
            at_most=bound,
            gb=worst["bytes"] / 1e9,
            link_gb_s=link / 1e9,
        )
    worker.terminate()
    worker.wait()
    if not args.no_baseline:
        alone = sum(baseline(report, cluster, args, name, sources[name], done) for name in sources)
        report.add("stories over their jobs on workers of their own", seconds / alone, at_most=1.10)


def baseline(report, cluster, args, name, source, done):
    """The seconds that one model's part of the stories takes on a worker of its own."""
    family, folder = source
    settings = {"family": family, "model": folder}
    own = [(request, job) for request, job in done if request["model"] == name]
    sample = own
    if name != "speech":
        settings |= CARDS[args.card]
        sample = own[:SAMPLE]
    requests, shared = zip(*sample, strict=True)
    each, jobs = on_its_own(cluster, name, settings, requests)
    differs = digests(jobs) != digests(shared)
    report.add(f"{name} differs from its own worker's", int(differs), at_most=0, seconds_each=each)
    return each * len(own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", choices=CARDS, help="bf16 on 80 GB, or int8 within 22 GiB")
    parser.add_argument("--stories", type=int, default=10)
    parser.add_argument("--pages", type=int, default=6)
    parser.add_argument("--no-baseline", action="store_true", help="start no workers of their own")
    parser.add_argument("--small", action="store_true", help="try it on a CPU, with tiny checkpoints")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    report = Report("a CPU" if args.small else torch.cuda.get_device_name())
    side = 64 if args.small else 1024
    picture = {"width": side, "height": side, "num_inference_steps": 4, "true_cfg_scale": 1}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        random_family.install(scratch / "plug-in")
        sys.path.append(str(scratch / "plug-in"))
        os.environ[random_family.OWN_TRANSFORMERS] = "1"
        if args.small:
            picture["resolution"] = 256
            draw, edit = (
                random_qwen_image.write_configuration(scratch / each, random_qwen_image.SMALL, each == "edit")
                for each in ("draw", "edit")
            )
        else:
            draw, edit = map(full_size.configuration, ("qwen-image", "qwen-image-edit"))
        size = speech_checkpoint.SMALL | {"codes": 2048} if args.small else speech_checkpoint.PUBLISHED
        speech = speech_checkpoint.write_configuration(scratch / "speech", "custom_voice", size)
        folders = {"draw": draw, "edit": edit, "speech": speech}
        sources = {name: (random_family.NAME, folder) for name, folder in folders.items()}
        models = ",".join(f"{name}={family}:{folder}" for name, (family, folder) in sources.items())
        with Cluster(scratch, model=None, models=models, device="cpu" if args.small else "cuda") as cluster:
            cluster.start_api()
            try:
                measure(report, cluster, args, sources, picture)
            except BaseException:
                print(cluster.processes[-1].log[-5000:])
                raise
    return report.finish(args.json)


if __name__ == "__main__":
    sys.exit(main())
