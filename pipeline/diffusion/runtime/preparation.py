"""The CPU work that readies a job: decode, scale, tokenize and draw noise. Any thread may do it."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.denoiser import Denoiser
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.diffusion.request.sizing import drawn_size, picture_param, reference_size
from inkmill.pipeline.diffusion.task import Canvas, ImageSample, ImageTask, Recipe, Reference
from inkmill.pipeline.lora.adapters import Adapters
from inkmill.pipeline.networks.language.writer import Writing
from inkmill.pipeline.pictures.extending import extended
from inkmill.pipeline.pictures.masks import Inpainting, cutout_mask, read_mask
from inkmill.pipeline.pictures.read import reread_picture
from inkmill.pipeline.pictures.seeds import noise_seed
from inkmill.pipeline.pictures.sizes import TOKEN_PIXELS, Size

# Drawing a picture's noise takes 10 ms, in which the device can already read the prompt.
_NOISE_THREADS = ThreadPoolExecutor(4, "noise")


@dataclass(frozen=True)
class Preparer:
    """Turns a plan's input and its files into a task."""

    architecture: Architecture
    request_type: type[Request]
    denoiser: Denoiser[Any]
    adapters: Adapters

    def __call__(
        self, request: Request, files: Sequence[bytes], owner: str, indexes: Sequence[int]
    ) -> ImageTask:
        if request.seed is None:
            raise ValueError("This input is not a plan's: it leaves its seed open.")
        architecture = self.architecture
        size = drawn_size(architecture, request)
        inpainting = _inpainting(request, files)
        references = self._references(request, files, inpainting)
        sizes = [reference.size for reference in references]
        writing = None
        if request.writes:
            writing = Writing(architecture.tokenize_chat(request, sizes), request.max_tokens)

        sigmas, timesteps = self._schedule(request, size)
        adapter, lora_digests = self.adapters.read(request.loras)
        costs = architecture.price(request, size, sizes)
        recipe = Recipe(
            request, owner, size, sigmas, timesteps, references, adapter, costs, inpainting, writing
        )
        if request.init_image is not None:
            recipe.init_image = self._init_image(recipe, files[len(request.images)])
        if inpainting and not (references and architecture.takes_mask_hint):
            recipe.canvas = self._canvas(inpainting, size)
        self._tokenize(recipe, request.prompt)
        samples = [self._sample(recipe, index, request.seed + index, files) for index in indexes]
        return ImageTask(
            recipe=recipe, samples=samples, cost=costs.total(len(samples)), lora_digests=lora_digests
        )

    def revise(self, task: ImageTask) -> None:
        """Ready a task to draw what its model wrote."""
        recipe = task.recipe
        recipe.revised_prompt = self.architecture.revised_prompt(recipe.request, task.text)
        self._tokenize(recipe, recipe.revised_prompt or "")

    def resize(self, task: ImageTask, size: Size) -> None:
        """Ready a task to draw at the size that its model chose."""
        recipe = task.recipe
        shapes = [reference.shape for reference in recipe.references]
        delivered, is_stretched = self.architecture.delivered_size(recipe.request, size, shapes)
        sizes = {**delivered._asdict(), "draw_size": str(size) if is_stretched else None}
        if size != recipe.size:
            for sample in task.samples:
                sample.latents = upload(self.denoiser.noise(sample.noise_seed, size), self.denoiser.device)
        recipe.request = recipe.request.model_copy(update=sizes)
        recipe.size = size
        recipe.rows = self.denoiser.rows(recipe)

    def default_timesteps(self) -> Tensor:
        defaults = self.architecture.defaults
        request = self.request_type.model_construct(
            prompt="", num_inference_steps=defaults.num_inference_steps
        )
        return self._schedule(request, Size(defaults.resolution, defaults.resolution))[1]

    def _schedule(self, request: Request, size: Size) -> tuple[list[float], Tensor]:
        sigmas = self.architecture.schedule(request, size)[request.first_step :]
        return sigmas, torch.tensor(sigmas[:-1]) * self.architecture.scheduler.num_train_timesteps

    def _tokenize(self, recipe: Recipe, prompt: str) -> None:
        sizes = [reference.size for reference in recipe.references]
        branches = self.architecture.branch_prompts(recipe.request, prompt)
        recipe.prompts = [
            self.architecture.tokenize(text, sizes, f"input.{name}") for name, text in branches.items()
        ]
        recipe.rows = self.denoiser.rows(recipe)

    def _sample(self, recipe: Recipe, index: int, seed: int, files: Sequence[bytes]) -> ImageSample:
        if recipe.request.output == "text":
            return ImageSample(
                recipe=recipe, index=index, seed=seed, steps=recipe.request.max_tokens, drawn=None
            )
        source = noise_seed(recipe.request, seed, files)
        drawn = _NOISE_THREADS.submit(self.denoiser.noise, source, recipe.size)
        steps = len(recipe.timesteps)
        return ImageSample(recipe=recipe, index=index, seed=seed, noise_seed=source, steps=steps, drawn=drawn)

    def _references(
        self, request: Request, files: Sequence[bytes], inpainting: Inpainting | None
    ) -> list[Reference]:
        """Decode and scale the references."""
        references = []
        for index, data in enumerate(files[: len(request.images)]):
            if inpainting and index == 0:
                image = inpainting.seen
            else:
                image = reread_picture(data, picture_param(request, index))
            size = reference_size(self.architecture, request, index, Size(*image.size))
            references.append(self._reference(image, size))
        if references and inpainting and self.architecture.takes_mask_hint:
            size = references[0].size
            references.append(self._reference(inpainting.hint(size), size))
        return references

    def _init_image(self, recipe: Recipe, data: bytes) -> Reference:
        request = recipe.request
        if recipe.inpainting and not request.images:
            return self._reference(recipe.inpainting.seen, recipe.size)
        image = reread_picture(data, "input.init_image")
        if request.exact_size and not request.draw_size:  # The output has another shape.
            image = ImageOps.fit(image, recipe.size, Image.Resampling.LANCZOS)
        return self._reference(image, recipe.size)

    def _canvas(self, inpainting: Inpainting, size: Size) -> Canvas:
        marked = torch.from_numpy(np.array(inpainting.hint(size).getchannel(0)))
        changes = functional.max_pool2d(marked[None].float(), TOKEN_PIXELS).view(-1, 1) > 0
        return Canvas(self._reference(inpainting.seen, size), changes)

    def _reference(self, image: Image.Image, size: Size) -> Reference:
        pixels, view = self.denoiser.look(image, size)
        digest = hashlib.sha256(repr((pixels.shape, view.shape)).encode())
        for tensor in (pixels, view):
            digest.update(tensor.numpy().data)
        return Reference(size, digest.digest(), pixels, view, Size(*image.size))


def _inpainting(request: Request, files: Sequence[bytes]) -> Inpainting | None:
    """The first picture, and the part of it to draw. A mask is the last file."""
    if not request.is_masked:
        return None
    picture = reread_picture(files[0], picture_param(request, 0))
    mask = None
    if request.mask_mode == "cutout":
        mask = cutout_mask(picture)
    elif request.mask is not None:
        mask = read_mask(reread_picture(files[-1], "input.mask"), picture, request.mask_mode, [])
    if request.extend is not None:
        return extended(picture, mask, request.extend)
    assert mask
    return Inpainting(picture, mask)
