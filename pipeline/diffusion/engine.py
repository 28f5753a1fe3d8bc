"""Qwen-Image-2.1, resident on one device."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

import torch
from pydantic import JsonValue
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from inkmill.pipeline.cache import Cache
from inkmill.pipeline.device import gib
from inkmill.pipeline.diffusion import sampler
from inkmill.pipeline.diffusion.frames import PendingFrame
from inkmill.pipeline.diffusion.memory import Footprint
from inkmill.pipeline.diffusion.outputs import Answer, write_output
from inkmill.pipeline.diffusion.preparation import Preparer
from inkmill.pipeline.diffusion.preview import Previewer
from inkmill.pipeline.diffusion.request import Request
from inkmill.pipeline.diffusion.stepper import Stepper
from inkmill.pipeline.diffusion.task import ImageSample, ImageTask, Recipe
from inkmill.pipeline.diffusion.warm_up import warm_up
from inkmill.pipeline.engine import Frame, Provenance, Sample, Task
from inkmill.pipeline.errors import DeviceFault, GenerationError, InputError
from inkmill.pipeline.families.qwen_image_21.prefix import Prefixes
from inkmill.pipeline.families.qwen_image_21.transformer import Transformer
from inkmill.pipeline.networks.qwen_vl.writer import Writer
from inkmill.pipeline.networks.vae.autoencoder import Vae
from inkmill.pipeline.pictures.write import write_preview
from inkmill.pipeline.timeline import Moment, upload

log = logging.getLogger(__name__)

# For the vision tower and the VAE. cuDNN's attention is left out: it plans each new length for 58 ms.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Move(NamedTuple):
    latents: Tensor
    velocity: Tensor
    stride: int  # how many of the schedule's steps it covers


@dataclass
class QwenImageEngine:
    preparer: Preparer
    prefixes: Prefixes
    writer: Writer | None
    transformer: Transformer
    stepper: Stepper
    vae: Vae
    previewer: Previewer
    cache: Cache
    footprint: Footprint
    provenance: Provenance
    model_name: str
    memory_bytes: int
    pace: float = 1.0
    _started: dict[Recipe, ImageTask] = field(default_factory=dict)

    @property
    def token_budget(self) -> int:
        return self.footprint.token_budget

    def warm_up(self) -> None:
        self.pace = warm_up(self, self.preparer.config, self.transformer.device)
        self.cache.clear()

    def prepare(
        self, request: Mapping[str, JsonValue], files: Sequence[bytes], *, owner: str, indexes: Sequence[int]
    ) -> ImageTask:
        task = self.preparer(Request.model_validate(request), files, owner, indexes)
        if task.writing and not self.writer:
            raise InputError("This worker was started with --no-writing.", code="cannot_write")
        task.memory_bytes = self.footprint.task_bytes(task)
        if task.memory_bytes > self.memory_bytes:
            raise InputError(
                f"This job needs {gib(task.memory_bytes)} beside the model, and the {self.provenance.device} "
                f"has {gib(self.memory_bytes)} for jobs. Use fewer references, a lower resolution (it is "
                f"{task.recipe.request.resolution}) or a smaller size.",
                param="input.resolution" if files else "input.size",
                code="does_not_fit",
            )
        return task

    def start(self, task: Task) -> None:
        assert isinstance(task, ImageTask)
        self._started[task.recipe] = task
        self._make_room()
        with self._operation(), self._charged(task.recipe):
            if task.writing and self.writer:
                pictures = task.references[: len(task.recipe.request.images)]
                self.writer.begin(
                    task.writing, [self.prefixes.sight(task.owner, picture) for picture in pictures]
                )
            else:
                self._ready(task)

    def _ready(self, task: ImageTask) -> None:
        """Compute what a task's image steps share."""
        recipe, model, host = task.recipe, self.transformer, task.adapter
        adapter = self.cache.get(host.digest, partial(model.place, host)) if host else None
        timesteps = torch.tensor(recipe.sigmas[:-1]) * self.preparer.config.scheduler.num_train_timesteps
        recipe.modulation = model.modulation(upload(timesteps, model.device), adapter)
        lanes = self.prefixes.lanes(
            task.owner, adapter, task.references, task.leads, task.instructions, recipe.size
        )
        for sample in task.samples:
            sample.latents = upload(sample.latents, model.device)
        recipe.lanes = lanes

    def step(self, samples: Sequence[Sample]) -> None:
        batch = cast(Sequence[ImageSample], samples)
        device, drawing = self.transformer.device, [sample for sample in batch if sample.tokens]
        with self._operation():
            began = Moment(device)
            moves, nearly_done = self._draw(drawing) if drawing else ([], began)
            ended = Moment(device)
            # A writer waits for its last token, and meanwhile the device has the pass just queued.
            for recipe in dict.fromkeys(sample.recipe for sample in batch if not sample.tokens):
                with self._charged(recipe):
                    self._write(self._started[recipe])
            nearly_done.wait()
        total = sum(sample.step_cost for sample in drawing)
        for sample, (latents, velocity, stride) in zip(drawing, moves, strict=True):
            sample.latents, sample.velocity, sample.velocity_step = latents, velocity, sample.step
            sample.step += stride
            sample.recipe.meter.charge(began, ended, sample.step_cost / total)

    def _write(self, task: ImageTask) -> None:
        """Write one token. When a rewrite ends, the task turns to its images."""
        writing, recipe = task.writing, task.recipe
        assert writing
        assert self.writer
        self.writer.advance(writing)
        if recipe.request.output == "text":
            task.samples[0].step = task.samples[0].steps if writing.ended else len(writing.ids)
        elif writing.ended:
            self.preparer.revise(task)
            self._ready(task)

    def _draw(self, batch: Sequence[ImageSample]) -> tuple[list[_Move], Moment]:
        rows = [(sample, lane) for sample in batch for lane in sample.recipe.lanes]
        velocities, nearly_done = self.stepper.velocities(
            [lane for _, lane in rows],
            [sample.latents for sample, _ in rows],
            [cast(Tensor, sample.recipe.modulation)[sample.step] for sample, _ in rows],
        )
        branches = iter(velocities)
        return [_move(sample, [next(branches) for _ in sample.recipe.lanes]) for sample in batch], nearly_done

    def preview(self, sample: Sample) -> Frame:
        assert isinstance(sample, ImageSample)
        with self._operation():
            guess = sample.latents
            if sample.velocity is not None:
                guess = guess.add(sample.velocity, alpha=-sample.recipe.sigmas[sample.step])
            return PendingFrame(
                self.previewer(guess, sample.recipe.size), partial(write_preview, seed=sample.seed)
            )

    def finish(self, sample: Sample) -> Frame:
        assert isinstance(sample, ImageSample)
        recipe = sample.recipe
        if recipe.writing and recipe.request.output == "text":
            return Answer(recipe.writing, sample.seed)
        with self._operation(), self._charged(recipe):
            image = self.vae.decode(sample.latents, recipe.size)
        with self._operation():
            return PendingFrame(image, partial(write_output, recipe, self.model_name, sample.seed))

    def release(self, task: Task) -> None:
        assert isinstance(task, ImageTask)
        task.drop_tensors()
        self.stepper.forget()
        self._started.pop(task.recipe, None)
        self._make_room()

    def _make_room(self) -> None:
        self.cache.limit(self.memory_bytes - sum(task.memory_bytes for task in self._started.values()))

    @contextmanager
    def _charged(self, recipe: Recipe) -> Iterator[None]:
        began = Moment(self.transformer.device)
        yield
        recipe.meter.charge(began, Moment(self.transformer.device))

    @contextmanager
    def _operation(self) -> Iterator[None]:
        """Run on the device, and sort any failure into the job's or the device's."""
        device = self.transformer.device
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with torch.inference_mode(), sdpa_kernel(_ATTENTION):
                yield
        except (torch.OutOfMemoryError, MemoryError) as error:
            self.cache.clear()
            raise GenerationError(
                "The device ran out of memory. Use a smaller size, a lower resolution or fewer references.",
                code="out_of_memory",
            ) from error
        except Exception as error:
            try:
                Moment(device).wait()
            except RuntimeError:
                raise DeviceFault(str(error)) from error
            log.exception("An operation failed, but the device still answers")
            raise GenerationError(
                "The model failed on this job. The worker's log has the cause.", code="engine_error"
            ) from error


def _move(sample: ImageSample, branches: Sequence[Tensor]) -> _Move:
    """One Euler step."""
    request, sigmas, step = sample.recipe.request, sample.recipe.sigmas, sample.step
    velocity, stride = sampler.guide(branches, request.true_cfg_scale), 1
    if request.step_cache and sample.velocity is not None:
        change = float((velocity - sample.velocity).norm() / velocity.norm())
        drift = change / max(abs(sigmas[step] - sigmas[sample.velocity_step]), 1e-9)
        stride = sampler.stride(sigmas, step, drift, request.step_cache)
    return _Move(sample.latents.add(velocity, alpha=sigmas[step + stride] - sigmas[step]), velocity, stride)
