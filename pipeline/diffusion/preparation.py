"""The CPU work that readies a job: decode, scale, tokenize and draw noise. Any thread may do it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from inkmill.pipeline.diffusion import cost, sampler, wording
from inkmill.pipeline.diffusion.lora import Adapters
from inkmill.pipeline.diffusion.request import Request
from inkmill.pipeline.diffusion.task import ImageSample, ImageTask, Recipe
from inkmill.pipeline.families.qwen_image_21.config import Config
from inkmill.pipeline.families.qwen_image_21.prefix import Reference
from inkmill.pipeline.networks.qwen_vl.template import Template, check_positions
from inkmill.pipeline.networks.qwen_vl.writer import Writing
from inkmill.pipeline.pictures.masks import Inpainting, read_mask
from inkmill.pipeline.pictures.read import reread_picture
from inkmill.pipeline.pictures.sizes import Size, fit
from inkmill.pipeline.pictures.write import on_white


@dataclass(frozen=True)
class Preparer:
    config: Config
    template: Template
    image_processor: Any
    adapters: Adapters
    dtype: torch.dtype

    def __call__(
        self, request: Request, files: Sequence[bytes], owner: str, indexes: Sequence[int]
    ) -> ImageTask:
        if request.width is None or request.height is None or request.seed is None:
            raise ValueError("This input is not a plan's: it leaves its size or its seed open.")
        config, size = self.config, Size(request.width, request.height)
        references, inpainting = self._references(request, files)
        sizes = [reference.size for reference in references]
        writing = None
        if request.writes:
            stretches = self.template.chat(wording.conversation(request), len(request.images))
            check_positions(stretches, sizes, "input.prompt")
            writing = Writing(stretches, request.max_tokens)

        sigmas = sampler.schedule(
            config.scheduler, size.tokens, request.num_inference_steps, config.sample_sigmas
        )
        costs = cost.step_cost(config, request, size, sizes), cost.finish_cost(config, request, size)
        recipe = Recipe(request, size, sigmas, *costs, inpainting, writing)
        samples = [self._sample(recipe, index, request.seed + index) for index in indexes]
        total = cost.job_cost(config, request, size, sizes, outputs=len(samples))
        task = ImageTask(recipe, samples, owner, self.adapters.load(request.loras), references, total)
        self._tokenize(task, request.prompt)
        return task

    def revise(self, task: ImageTask) -> None:
        """Draw what the model wrote, or the user's own prompt if it wrote nothing of use."""
        task.recipe.revised_prompt = wording.after_thinking(task.text) or task.recipe.request.prompt
        self._tokenize(task, task.recipe.revised_prompt)

    def _tokenize(self, task: ImageTask, prompt: str) -> None:
        task.instructions, sizes = [], [reference.size for reference in task.references]
        for name, text in wording.branch_prompts(task.recipe.request, prompt).items():
            *task.leads, instruction = stretches = self.template.stretches(text, len(sizes))
            check_positions(stretches, sizes, f"input.{name}")
            task.instructions.append(instruction)

    def _sample(self, recipe: Recipe, index: int, seed: int) -> ImageSample:
        if recipe.request.output == "text":
            return ImageSample(recipe, index, seed, recipe.request.max_tokens, torch.empty(0))
        noise = sampler.noise(seed, self.config.vae.z_dim, recipe.size, self.dtype)
        return ImageSample(recipe, index, seed, len(recipe.sigmas) - 1, noise)

    def _references(
        self, request: Request, files: Sequence[bytes]
    ) -> tuple[list[Reference], Inpainting | None]:
        """A mask is the last file."""
        references, inpainting = [], None
        for index, data in enumerate(files[: len(request.images)]):
            image = reread_picture(data, f"input.images[{index}]")
            size = fit(Size(*image.size), request.resolution, self.config.least_reference_pixels)
            references.append(self._reference(image.resize(size, Image.Resampling.LANCZOS)))
            if request.mask is not None and index == 0:
                inpainting = Inpainting(
                    image, read_mask(reread_picture(files[-1], "input.mask"), image.size, [])
                )
        if inpainting:
            references.append(self._reference(inpainting.hint(references[0].size)))
        return references, inpainting

    def _reference(self, image: Image.Image) -> Reference:
        pixels, size = np.array(image), Size(*image.size)
        patches = self.image_processor(images=[on_white(image)], do_resize=False, return_tensors="pt")
        digest = hashlib.sha256(pixels.data).digest() + str(size).encode()
        return Reference(size, digest, torch.from_numpy(pixels), patches["pixel_values"].to(self.dtype))
