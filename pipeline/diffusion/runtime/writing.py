"""The steps in which a picture model writes: a rewrite of its prompt, or an answer to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from inkmill.pipeline.device.timeline import Moment
from inkmill.pipeline.diffusion.denoiser import Denoiser
from inkmill.pipeline.diffusion.task import ImageTask
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.networks.language.writer import Writing


def write_tokens(denoiser: Denoiser[Any], tasks: Sequence[ImageTask]) -> list[ImageTask]:
    """Write one token of each task. Gives those whose rewrite has ended."""
    writings = {task: task.writing for task in tasks if task.writing}
    if not writings or not denoiser.writer:
        return []
    began = Moment(denoiser.device)
    denoiser.writer.advance(list(writings.values()))
    ended = Moment(denoiser.device)
    rewritten = []
    for task, writing in writings.items():
        task.recipe.meter.charge(began, ended, 1 / len(writings))
        if task.recipe.request.output == "text":
            sample = task.samples[0]
            sample.step = sample.steps if writing.ended else len(writing.ids)
        elif writing.ended:
            rewritten.append(task)
    return rewritten


@dataclass(frozen=True)
class Answer:
    writing: Writing
    seed: int

    def encode(self) -> Artifact:
        writing = self.writing
        details: dict[str, JsonValue] = {
            "text": writing.text,
            "finish_reason": writing.finish_reason,
            "prompt_tokens": writing.prompt_tokens,
            "completion_tokens": len(writing.ids),
        }
        return Artifact(writing.text.encode(), "text/plain; charset=utf-8", "txt", 0, 0, self.seed, details)
