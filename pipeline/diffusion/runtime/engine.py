"""The diffusion engine: any picture family's denoiser, resident on one device."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from pydantic import JsonValue
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from inkmill.pipeline.device.gpus import gib
from inkmill.pipeline.device.operations import operation
from inkmill.pipeline.device.timeline import Moment, upload
from inkmill.pipeline.diffusion.denoiser import Denoiser, Move
from inkmill.pipeline.diffusion.request.fields import Request
from inkmill.pipeline.diffusion.runtime import sampler
from inkmill.pipeline.diffusion.runtime.frames import PendingPicture
from inkmill.pipeline.diffusion.runtime.memory import Footprint
from inkmill.pipeline.diffusion.runtime.outputs import Answer, write_output
from inkmill.pipeline.diffusion.runtime.preparation import Preparer
from inkmill.pipeline.diffusion.runtime.preview import Previewer
from inkmill.pipeline.diffusion.runtime.task import Computed, ImageSample, ImageTask, Recipe, Unmasked
from inkmill.pipeline.diffusion.runtime.warm_up import warm_up
from inkmill.pipeline.engine import Engine, Frame, Provenance, Sample, Task
from inkmill.pipeline.errors import GenerationError, InputError
from inkmill.pipeline.pictures.write import write_preview

# For the vision tower and the VAE. cuDNN's attention is left out: it plans each new length for 58 ms.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Progress(NamedTuple):
    """A sample's state after a pass. It is applied only once the whole batch has succeeded."""

    step: int
    latents: Tensor
    velocity: Tensor
    history: Sequence[Computed]


class DiffusionEngine(Engine):
    """Batches, samples, forecasts, previews and decodes, for whichever family's denoiser it is given."""

    def __init__(
        self,
        preparer: Preparer,
        previewer: Previewer,
        footprint: Footprint,
        provenance: Provenance,
        model_name: str,
        memory_bytes: int,
    ) -> None:
        self.preparer = preparer
        self.architecture = preparer.architecture
        self.denoiser = preparer.denoiser
        self.cache = self.denoiser.cache
        self.provenance = provenance
        self.memory_bytes = memory_bytes
        self.token_budget = footprint.token_budget
        self._previewer = previewer
        self._footprint = footprint
        self._model_name = model_name
        self._started: dict[Recipe, ImageTask] = {}

    def warm_up(self) -> None:
        self.pace = warm_up(self, self.architecture, self.denoiser.device)
        self.reset()

    def reset(self) -> None:
        """Forget the warm-up's jobs, and get ready for the default one."""
        self.cache.clear()
        with self._operation():
            self.denoiser.expect(self.preparer.default_timesteps())

    def prepare(
        self, request: Mapping[str, JsonValue], files: Sequence[bytes], *, owner: str, indexes: Sequence[int]
    ) -> ImageTask:
        task = self.preparer(Request.model_validate(request), files, owner, indexes)
        if task.writing and not self.denoiser.writer:
            raise InputError("This worker was started with --no-writing.", code="cannot_write")
        task.memory_bytes = self._footprint.task_bytes(task)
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
            self._begin(task.recipe)
            for sample in task.samples:
                sample.wait_for_noise()
                sample.latents = upload(sample.latents, self.denoiser.device)
                sample.noise = sample.latents if task.recipe.canvas else None

    def _begin(self, recipe: Recipe) -> None:
        denoiser = self.denoiser
        if recipe.writing and denoiser.writer:
            pictures = recipe.references[: len(recipe.request.images)]
            denoiser.writer.begin(
                recipe.writing, [denoiser.features(recipe.owner, each) for each in pictures]
            )
        else:
            self._condition(recipe)

    def _condition(self, recipe: Recipe) -> None:
        """Compute what a job's image steps share."""
        adapter = None
        if recipe.adapter:
            adapter = self.cache.get(
                recipe.adapter.digest, partial(self.denoiser.loader.place, recipe.adapter)
            )
        if recipe.canvas:
            original = self.denoiser.latents(recipe.owner, recipe.canvas.picture)
            recipe.unmasked = Unmasked(original, upload(recipe.canvas.changes, self.denoiser.device))
        recipe.branches = self.denoiser.condition(recipe, adapter)

    def step(self, samples: Sequence[Sample]) -> None:
        batch = cast(Sequence[ImageSample], samples)
        device = self.denoiser.device
        drawing = [sample for sample in batch if sample.tokens]
        with self._operation():
            began = Moment(device)
            results, nearly_done = self._draw(drawing)
            ended = Moment(device)
            # A writer waits for its last token, and meanwhile the device has the pass just queued.
            self._write(list(dict.fromkeys(sample.recipe for sample in batch if not sample.tokens)))
            (nearly_done or began).wait()
        total = sum(sample.recipe.costs.step for sample in drawing)
        for sample, progress in zip(drawing, results, strict=True):
            sample.velocity_step = sample.step
            sample.step, sample.latents, sample.velocity, sample.history = progress
            sample.recipe.meter.charge(began, ended, sample.recipe.costs.step / total)

    def _write(self, recipes: Sequence[Recipe]) -> None:
        """Write one token of each. When a rewrite ends, its task turns to its images."""
        writings = {recipe: recipe.writing for recipe in recipes if recipe.writing}
        if not writings or not self.denoiser.writer:
            return
        began = Moment(self.denoiser.device)
        self.denoiser.writer.advance(list(writings.values()))
        ended = Moment(self.denoiser.device)
        for recipe, writing in writings.items():
            recipe.meter.charge(began, ended, 1 / len(writings))
            task = self._started[recipe]
            if recipe.request.output == "text":
                task.samples[0].step = task.samples[0].steps if writing.ended else len(writing.ids)
            elif writing.ended:
                with self._charged(recipe):
                    self.preparer.revise(task)
                    self._condition(recipe)

    def _draw(self, batch: Sequence[ImageSample]) -> tuple[list[_Progress], Moment | None]:
        if not batch:
            return [], None
        moves: list[Move[Any]] = [
            Move(branch, sample.latents, sample.step) for sample in batch for branch in sample.recipe.branches
        ]
        outputs, nearly_done = self.denoiser.advance(moves)
        hidden = iter(outputs)
        results = [self._euler(sample, [next(hidden) for _ in sample.recipe.branches]) for sample in batch]
        return results, nearly_done

    def _euler(self, sample: ImageSample, hidden: Sequence[Tensor]) -> _Progress:
        """Take the step that was computed, and any that are skipped or forecast after it."""
        recipe = sample.recipe
        sigmas = recipe.sigmas
        velocity = guided_velocity(self.denoiser, recipe, hidden, sample.step)
        step = sample.step + _stride(sample, velocity)
        latents = sample.latents.add(velocity, alpha=sigmas[step] - sigmas[sample.step])
        if recipe.computed is None:
            return _Progress(step, _within_mask(sample, latents, step), velocity, ())
        # A copy, because a view would keep the whole batch's rows alive.
        history = (*sample.history[-1:], Computed(sample.step, [rows.clone() for rows in hidden]))
        while step < sample.steps and step not in recipe.computed:
            velocity = guided_velocity(self.denoiser, recipe, sampler.forecast(history, step), step)
            latents = latents.add(velocity, alpha=sigmas[step + 1] - sigmas[step])
            step += 1
        return _Progress(step, _within_mask(sample, latents, step), velocity, history)

    def preview(self, sample: Sample) -> Frame:
        assert isinstance(sample, ImageSample)
        with self._operation():
            guess = sample.latents
            if sample.velocity is not None:
                guess = guess.add(sample.velocity, alpha=-sample.recipe.sigmas[sample.step])
            return PendingPicture(
                self._previewer(guess, sample.recipe.size), partial(write_preview, seed=sample.seed)
            )

    def finish(self, sample: Sample) -> Frame:
        assert isinstance(sample, ImageSample)
        recipe = sample.recipe
        if recipe.writing and recipe.request.output == "text":
            return Answer(recipe.writing, sample.seed)
        with self._operation(), self._charged(recipe):
            image = self.denoiser.vae.decode(sample.latents, recipe.size)
        with self._operation():
            return PendingPicture(image, partial(write_output, recipe, self._model_name, sample.seed))

    def release(self, task: Task) -> None:
        assert isinstance(task, ImageTask)
        task.drop_tensors()
        self.denoiser.forget()
        self._started.pop(task.recipe, None)
        self._make_room()

    def _make_room(self) -> None:
        self.cache.limit(self.memory_bytes - sum(task.memory_bytes for task in self._started.values()))

    @contextmanager
    def _charged(self, recipe: Recipe) -> Iterator[None]:
        began = Moment(self.denoiser.device)
        yield
        recipe.meter.charge(began, Moment(self.denoiser.device))

    @contextmanager
    def _operation(self) -> Iterator[None]:
        remedy = "Use a smaller size, a lower resolution or fewer references."
        try:
            with operation(self.denoiser.device, remedy), sdpa_kernel(ATTENTION):
                yield
        except GenerationError as error:
            if error.code == "out_of_memory":
                self.cache.clear()
            raise


def guided_velocity(denoiser: Denoiser[Any], recipe: Recipe, hidden: Sequence[Tensor], step: int) -> Tensor:
    """The one velocity that a step follows, from the last block's output for each guidance branch."""
    branches = zip(recipe.branches, hidden, strict=True)
    wanted, *unwanted = (denoiser.read_out(branch, rows, step) for branch, rows in branches)
    if not unwanted:
        return wanted
    return denoiser.guide(wanted, unwanted[0], recipe.request.true_cfg_scale)


def _within_mask(sample: ImageSample, latents: Tensor, step: int) -> Tensor:
    """Outside a mask, put back the original as it would be at this step's level of noise."""
    unmasked = sample.recipe.unmasked
    if unmasked is None or sample.noise is None:
        return latents
    noised = torch.lerp(unmasked.latents, sample.noise, sample.recipe.sigmas[step])
    return torch.where(unmasked.changes, latents, noised)


def _stride(sample: ImageSample, velocity: Tensor) -> int:
    """How many steps this velocity serves, which is more than one only under the step cache."""
    threshold = sample.recipe.request.step_cache
    if not threshold or sample.velocity is None:
        return 1
    sigmas = sample.recipe.sigmas
    change = float((velocity - sample.velocity).norm() / velocity.norm())
    drift = change / max(abs(sigmas[sample.step] - sigmas[sample.velocity_step]), 1e-9)
    return sampler.stride(sigmas, sample.step, drift, threshold)
