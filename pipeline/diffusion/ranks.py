"""One engine on several devices. The worker's process is rank 0, and starts a process for each of the others.

Every rank holds a whole engine and is given the same calls in the same order. Only the transformer's passes
are shared out, so nothing else has to know. Ranks cannot recover one by one: when any fails, the worker ends.
"""

import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
from pydantic import JsonValue
from torch import distributed

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.engine import QwenImageEngine
from inkmill.pipeline.diffusion.loading import WEIGHT_FILES, load_engine
from inkmill.pipeline.diffusion.sharding import Group
from inkmill.pipeline.diffusion.task import ImageSample, ImageTask, Recipe
from inkmill.pipeline.diffusion.warm_up import warm_up
from inkmill.pipeline.engine import EngineOptions, Frame, Sample, Task
from inkmill.pipeline.errors import DeviceFault, GenerationError, SetupError
from inkmill.pipeline.families.qwen_image_21.config import Config
from inkmill.pipeline.family import LoraStore
from inkmill.pipeline.kernels.select import find_device

log = logging.getLogger(__name__)


class Leader:
    def __init__(
        self, checkpoint: Checkpoint, config: Config, options: EngineOptions, loras: LoraStore | None
    ) -> None:
        first = find_device(options.device)
        devices = [
            "cpu" if first.type == "cpu" else f"cuda:{first.index + rank}" for rank in range(options.gpus)
        ]
        if first.type == "cuda" and first.index + options.gpus > (count := torch.cuda.device_count()):
            raise SetupError(
                f"--gpus {options.gpus} needs {devices[0]} to {devices[-1]}, but this machine has {count}."
            )
        checkpoint.fetch(*WEIGHT_FILES)
        command = [sys.executable, "-m", __name__]
        self._followers = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in devices[1:]]
        with tempfile.TemporaryDirectory() as folder:
            own, *others = (
                (checkpoint, config, replace(options, device=device), rank, Path(folder, "meeting"))
                for rank, device in enumerate(devices)
            )
            for rank, (follower, arguments) in enumerate(zip(self._followers, others, strict=True), start=1):
                threading.Thread(target=_exit_with, args=(follower, rank), daemon=True).start()
                _send(follower, pickle.dumps(arguments))
            self._engine = _join(*own, loras)
        self._numbers: dict[Recipe, int] = {}
        self.provenance, self.memory_bytes = self._engine.provenance, self._engine.memory_bytes
        self.token_budget, self.pace = self._engine.token_budget, 1.0

    def warm_up(self) -> None:
        self.pace = warm_up(self, self._engine.preparer.config, self._engine.transformer.device)
        self._together(("clear",), self._engine.cache.clear)

    def prepare(
        self, request: Mapping[str, JsonValue], files: Sequence[bytes], *, owner: str, indexes: Sequence[int]
    ) -> Task:
        return self._engine.prepare(request, files, owner=owner, indexes=indexes)

    def start(self, task: Task) -> None:
        assert isinstance(task, ImageTask)
        self._numbers[task.recipe] = id(task)
        self._together(("start", id(task), task), lambda: self._engine.start(task))

    def step(self, samples: Sequence[Sample]) -> None:
        places = [
            (self._numbers[sample.recipe], sample.index) for sample in cast(Sequence[ImageSample], samples)
        ]
        self._together(("step", places), lambda: self._engine.step(samples))

    def preview(self, sample: Sample) -> Frame:
        return self._engine.preview(sample)

    def finish(self, sample: Sample) -> Frame:
        try:
            return self._engine.finish(sample)
        except GenerationError as error:  # it may have emptied this rank's cache, and no other's
            raise DeviceFault(f"One rank failed, so all stop: {error}") from error

    def release(self, task: Task) -> None:
        assert isinstance(task, ImageTask)
        if self._numbers.pop(task.recipe, None) is not None:
            self._together(("release", id(task)), lambda: self._engine.release(task))

    def _together(self, order: tuple[object, ...], own_part: Callable[[], None]) -> None:
        message = pickle.dumps(order)
        try:
            for follower in self._followers:
                _send(follower, message)
            own_part()
        except (GenerationError, OSError) as error:
            raise DeviceFault(f"One rank failed, so all stop: {error}") from error


def _send(follower: "subprocess.Popen[bytes]", message: bytes) -> None:
    assert follower.stdin
    follower.stdin.write(message)
    follower.stdin.flush()


def _exit_with(follower: "subprocess.Popen[bytes]", rank: int) -> NoReturn:
    """The device's thread may wait for that rank for ever. The jobs' leases lapse, and they are retried."""
    log.error("Rank %d ended with status %d, so this worker exits", rank, follower.wait())
    os._exit(1)


def _join(
    checkpoint: Checkpoint,
    config: Config,
    options: EngineOptions,
    rank: int,
    meeting: Path,
    loras: LoraStore | None = None,
) -> QwenImageEngine:
    device = find_device(options.device)
    if sys.platform == "linux":  # the ranks share a machine, and need listen nowhere else
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, meeting.as_uri(), world_size=options.gpus, rank=rank)
    return load_engine(checkpoint, config, options, loras, Group(rank, options.gpus, device))


def _follow() -> NoReturn:
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                orders.put(pickle.load(sys.stdin.buffer))  # from our own parent, and nobody else
        finally:
            os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 drains first, and its end is ours
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=listen, daemon=True).start()
    engine, tasks = _join(*orders.get()), {}
    while True:
        match orders.get():
            case "start", number, task:
                tasks[number] = task
                engine.start(task)
            case "step", places:
                engine.step(
                    [next(s for s in tasks[number].samples if s.index == index) for number, index in places]
                )
            case ("clear",):
                engine.cache.clear()
            case "release", number:
                engine.release(tasks.pop(number))


if __name__ == "__main__":
    try:
        _follow()
    except BaseException:
        log.exception("A rank failed")
        os._exit(1)
