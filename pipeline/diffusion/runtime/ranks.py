"""One engine on several devices. The worker's process is rank 0, and starts a process for each of the others.

Every rank holds a whole engine and is given the same calls in the same order. Only the transformer's passes
are shared out, so nothing else has to know. Ranks cannot recover one by one: when any fails, the worker ends.
"""

import logging
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

import torch
from pydantic import JsonValue
from torch import distributed
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

from inkmill.pipeline.diffusion.runtime.engine import DiffusionEngine
from inkmill.pipeline.diffusion.runtime.warm_up import warm_up
from inkmill.pipeline.diffusion.task import ImageSample, ImageTask, Recipe
from inkmill.pipeline.engine import Engine, EngineOptions, Frame, Sample, Task
from inkmill.pipeline.errors import DeviceFault, GenerationError, SetupError
from inkmill.pipeline.family import LoraStore
from inkmill.pipeline.kernels.select import find_device
from inkmill.pipeline.networks.dit.sharding import ProcessGroup

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"

Load = Callable[[EngineOptions, LoraStore | None, ProcessGroup], DiffusionEngine]  # It is pickled.


class Leader(Engine):
    """Rank 0. It passes each call on to the other ranks, and then does its own part."""

    def __init__(self, load: Load, options: EngineOptions, loras: LoraStore | None) -> None:
        first = find_device(options.device)
        devices = [
            "cpu" if first.type == "cpu" else f"cuda:{first.index + rank}" for rank in range(options.gpus)
        ]
        if first.type == "cuda" and first.index + options.gpus > (count := torch.cuda.device_count()):
            raise SetupError(
                f"--gpus {options.gpus} needs {devices[0]} to {devices[-1]}, but this machine has {count}."
            )
        command = [sys.executable, "-m", __name__]
        self._followers = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in devices[1:]]
        # The ranks meet through a socket. A file would have to outlive them all, and then be left behind.
        listener = socket.create_server((_LOOPBACK, 0))  # Left to itself, torch listens on every interface.
        port = listener.getsockname()[1]
        self._meeting = TCPStore(
            _LOOPBACK,
            port,
            options.gpus,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        for rank, follower in enumerate(self._followers, start=1):
            threading.Thread(target=_exit_with, args=(follower, rank), daemon=True).start()
            own_options = replace(options, device=devices[rank])
            _send(follower, pickle.dumps((load, own_options, rank, port)))
        self._engine = _join(load, replace(options, device=devices[0]), 0, self._meeting, loras)
        self._numbers: dict[Recipe, int] = {}
        self.provenance = self._engine.provenance
        self.memory_bytes = self._engine.memory_bytes
        self.token_budget = self._engine.token_budget

    def warm_up(self) -> None:
        self.pace = warm_up(self, self._engine.preparer, self._engine.task_for)
        self._together(("reset",), self._engine.reset)

    def prepare(
        self, request: Mapping[str, JsonValue], files: Sequence[bytes], *, owner: str, indexes: Sequence[int]
    ) -> Task:
        return self._engine.prepare(request, files, owner=owner, indexes=indexes)

    def start(self, task: Task) -> None:
        assert isinstance(task, ImageTask)
        self._numbers[task.recipe] = id(task)
        for sample in task.samples:
            sample.wait_for_noise()  # It goes to the other ranks with the task.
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
    """Exit when a rank does, or a step would wait for it for ever. The jobs are then retried."""
    log.error("Rank %d ended with status %d, so this worker exits", rank, follower.wait())
    os._exit(1)


def _join(
    load: Load, options: EngineOptions, rank: int, meeting: Store, loras: LoraStore | None = None
) -> DiffusionEngine:
    device = find_device(options.device)
    if sys.platform == "linux":  # the ranks share a machine, and need listen nowhere else
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=meeting, world_size=options.gpus, rank=rank)
    return load(options, loras, ProcessGroup(rank, options.gpus, device))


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
    load, options, rank, port = orders.get()
    engine = _join(load, options, rank, TCPStore(_LOOPBACK, port, options.gpus))
    tasks = {}
    while True:
        match orders.get():
            case "start", number, task:
                tasks[number] = task
                engine.start(task)
            case "step", places:
                engine.step(
                    [next(s for s in tasks[number].samples if s.index == index) for number, index in places]
                )
            case ("reset",):
                engine.reset()
            case "release", number:
                engine.release(tasks.pop(number))


if __name__ == "__main__":
    try:
        _follow()
    except BaseException:
        log.exception("A rank failed")
        os._exit(1)
