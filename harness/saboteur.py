"""Wraps the real engine, and misbehaves when a prompt says so. It changes no pixel.

[slow]    each step takes 0.1 s longer        [crash]  the process is killed at the second step
[hang]    the second step never returns       [fault]  the device fails at the second step
[refuse]  the job fails at the second step    [bug]    preparing raises an error that quotes the prompt

[late hang] and [late fault] show only when the picture is waited for, as they may on a GPU.
With [count]FILE, each step adds a byte to that file, and does not end until FILE.go exists.
A worker started with `test_token_budget=N` packs at most N rows in a step, so that small jobs can fill it.
With `test_slowdown=N`, its device takes N times the CPU time that it uses, whoever else wants the cores.
With `test_kill_in_switch=FILE`, it is killed half-way through a switch of models, once FILE exists.
"""

import os
import signal
import threading
import time
import weakref
from pathlib import Path

from harness.waiting import until
from inkmill.pipeline.device.arena import Arena
from inkmill.pipeline.device.timeline import Moment
from inkmill.pipeline.diffusion.model import PictureModel
from inkmill.pipeline.errors import DeviceFault, GenerationError

SLOW_STEP_SECONDS = 0.1


class Saboteur:
    """An engine that passes each call to the real one, and adds the fault that the prompt asks for."""

    def __init__(self, engine):
        self._engine = engine
        self._prompts = {}
        self.token_budget = int(os.environ.get("INKMILL_TEST_TOKEN_BUDGET", engine.token_budget))

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def prepare(self, request, files, **rest):
        if "[bug]" in request["prompt"]:
            raise KeyError(request["prompt"])
        task = self._engine.prepare(request, files, **rest)
        for sample in task.samples:
            self._prompts[id(sample)] = request["prompt"]
            weakref.finalize(sample, self._prompts.pop, id(sample), None)
        return task

    def step(self, samples):
        if any("[slow]" in self._prompts[id(sample)] for sample in samples):
            time.sleep(SLOW_STEP_SECONDS)
        for sample in samples:
            if tally := self._prompts[id(sample)].partition("[count]")[2]:
                with Path(tally).open("ab") as file:
                    file.write(b".")
                until(Path(f"{tally}.go").exists)
        orders = " ".join(self._prompts[id(sample)] for sample in samples if sample.step >= 1)
        if "[crash]" in orders:
            os.kill(os.getpid(), signal.SIGKILL)
        if "[hang]" in orders:
            threading.Event().wait()
        if "[fault]" in orders:
            raise DeviceFault("The device fell off the bus.")
        if "[refuse]" in orders:
            raise GenerationError("The picture came out as NaN.", code="not_a_number")
        self._engine.step(samples)

    def finish(self, sample):
        prompt = self._prompts[id(sample)]
        return LostFrame(prompt) if "[late " in prompt else self._engine.finish(sample)


class LostFrame:
    def __init__(self, prompt):
        self._prompt = prompt

    def encode(self):
        if "[late hang]" in self._prompt:
            threading.Event().wait()
        raise DeviceFault("The device fell off the bus.")


def _slow_down(factor):
    """The engine marks a Moment at each end of an operation, so it counts this wait as the device's time."""
    mark, last = Moment.__init__, threading.local()

    def wait_and_mark(moment, device):
        if hasattr(last, "wall"):
            time.sleep(max(0, last.wall + factor * (time.thread_time() - last.cpu) - time.monotonic()))
        last.wall, last.cpu = time.monotonic(), time.thread_time()
        mark(moment, device)

    Moment.__init__ = wait_and_mark


def _kill_in_switch(order):
    restore = Arena._restore

    def restore_or_die(arena, pages):
        if len(pages) > 1 and order.exists():
            order.unlink()
            restore(arena, sorted(pages)[: len(pages) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        restore(arena, pages)

    Arena._restore = restore_or_die


def install():
    if order := os.environ.get("INKMILL_TEST_KILL_IN_SWITCH"):
        _kill_in_switch(Path(order))
    if factor := float(os.environ.get("INKMILL_TEST_SLOWDOWN", 0)):
        _slow_down(factor)
    load = PictureModel.load
    PictureModel.load = lambda *arguments: Saboteur(load(*arguments))
