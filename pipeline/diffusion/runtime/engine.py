"""The diffusion engine: any picture family's denoiser, resident on one device."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

from pydantic import JsonValue
from torch.nn.attention import SDPBackend, sdpa_kernel

from inkmill.pipeline.device.gpus import gib
from inkmill.pipeline.device.operations import operation
from inkmill.pipeline.device.timeline import Moment, upload
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.runtime import sampler
from inkmill.pipeline.diffusion.runtime.memory import Footprint
from inkmill.pipeline.diffusion.runtime.outputs import PendingPicture, write_output
from inkmill.pipeline.diffusion.runtime.preparation import Preparer
from inkmill.pipeline.diffusion.runtime.preview import Previewer
from inkmill.pipeline.diffusion.runtime.warm_up import warm_up
from inkmill.pipeline.diffusion.runtime.writing import Answer, write_tokens
from inkmill.pipeline.diffusion.task import ImageSample, ImageTask, Recipe, Unmasked
from inkmill.pipeline.engine import Engine, Frame, Provenance, Sample, Task
from inkmill.pipeline.errors import GenerationError, InputError
from inkmill.pipeline.pictures.write import write_preview

# For the vision tower and the VAE. cuDNN's attention is left out: it plans each new length for 58 ms.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
        self.pace = warm_up(self, self.preparer, self.task_for)
        self.reset()

    def reset(self) -> None:
        """Forget the warm-up's jobs, and get ready for the default one."""
        self.cache.clear()
        with self._operation():
            self.denoiser.expect(self.preparer.default_timesteps())

    def prepare(
        self, request: Mapping[str, JsonValue], files: Sequence[bytes], *, owner: str, indexes: Sequence[int]
    ) -> ImageTask:
        return self.task_for(self.preparer.request_type.model_validate(request), files, owner, indexes)

    def task_for(
        self, request: Request, files: Sequence[bytes], owner: str, indexes: Sequence[int]
    ) -> ImageTask:
        task = self.preparer(request, files, owner, indexes)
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
            if task.writing:
                self.denoiser.begin_writing(task.recipe)
            elif task.recipe.request.width:
                self._condition(task)
            for sample in task.samples:  # The device reads the prompt while the noise is drawn.
                sample.wait_for_noise()
                sample.latents = upload(sample.latents, self.denoiser.device)
                sample.noise = sample.latents if task.recipe.canvas else None
            if task.recipe.init_image:
                picture = self.denoiser.latents(task.recipe.owner, task.recipe.init_image)
                for sample in task.samples:
                    sample.latents = picture.float().lerp(sample.latents, task.recipe.sigmas[0])
            if not task.writing and not task.recipe.branches:
                self._condition(task)

    def _condition(self, task: ImageTask) -> None:
        """Compute what a job's image steps share."""
        recipe = task.recipe
        if recipe.request.width is None:
            self.preparer.resize(task, self.denoiser.choose_size(recipe))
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
            results, nearly_done = sampler.draw(self.denoiser, drawing)
            ended = Moment(device)
            # A writer waits for its last token, and meanwhile the device has the pass just queued.
            self._write([sample for sample in batch if not sample.tokens])
            (nearly_done or began).wait()
        total = sum(sample.recipe.costs.step for sample in drawing)
        for sample, advanced in zip(drawing, results, strict=True):
            sample.velocity_step = sample.step
            sample.step, sample.latents, sample.velocity, sample.history = advanced
            sample.recipe.meter.charge(began, ended, sample.recipe.costs.step / total)

    def _write(self, batch: Sequence[ImageSample]) -> None:
        """Write one token of each task. When a rewrite ends, its task goes on to its images."""
        tasks = list(dict.fromkeys(self._started[sample.recipe] for sample in batch))
        for task in write_tokens(self.denoiser, tasks):
            with self._charged(task.recipe):
                self.preparer.revise(task)
                self._condition(task)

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
