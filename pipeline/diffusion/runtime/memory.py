"""How much of the device a job will take, known before it starts."""

from dataclasses import dataclass
from typing import Any

from inkmill.pipeline.diffusion.denoiser import Denoiser
from inkmill.pipeline.diffusion.task import ImageTask
from inkmill.pipeline.pictures.sizes import Size

_LATENT_COPIES = 4  # A sample has its latents, its velocity and perhaps its noise, and makes the next.
_HIDDEN_COPIES = 4  # Forecasting keeps two outputs, and makes the next and a forecast before it drops one.


@dataclass(frozen=True)
class Footprint:
    """Works out the device memory that a job needs, so that one that cannot fit is refused."""

    denoiser: Denoiser[Any]
    token_budget: int

    @property
    def workspace_bytes(self) -> int:
        """The memory that is set aside for the running operation: a full batch, or a strip's decoding."""
        denoiser = self.denoiser
        decoding = denoiser.vae.config.decoding_bytes(Size(1024, 1024), denoiser.dtype.itemsize)
        return max(denoiser.pass_bytes(2 * self.token_budget), decoding)

    def task_bytes(self, task: ImageTask) -> int:
        """The memory that a job holds throughout, plus what its largest operation needs beyond that."""
        denoiser = self.denoiser
        recipe = task.recipe
        value_bytes = denoiser.dtype.itemsize
        kept = denoiser.held_bytes(recipe)
        latent_bytes = 4 * recipe.size.tokens * denoiser.vae.token_channels
        kept += _LATENT_COPIES * latent_bytes * sum(sample.drawn is not None for sample in task.samples)
        if recipe.adapter:
            kept += recipe.adapter.nbytes
        if recipe.computed:
            hidden_bytes = recipe.size.tokens * denoiser.width * value_bytes
            kept += _HIDDEN_COPIES * hidden_bytes * len(recipe.prompts) * len(task.samples)

        vae = denoiser.vae.config
        largest = max(
            denoiser.pass_bytes(recipe.rows),
            denoiser.condition_bytes(recipe),
            vae.decoding_bytes(recipe.size, value_bytes),
            vae.encoding_bytes(recipe.size, value_bytes) if recipe.canvas or recipe.init_image else 0,
            *(vae.encoding_bytes(reference.size, value_bytes) for reference in recipe.references),
        )
        return kept + max(0, largest - self.workspace_bytes)
