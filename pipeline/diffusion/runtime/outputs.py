"""From what the model made to the file that a job delivers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import JsonValue
from torch import Tensor

from inkmill.pipeline.device.timeline import Moment, download
from inkmill.pipeline.diffusion.task import Recipe
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import DeviceFault, GenerationError
from inkmill.pipeline.pictures.write import cropped, on_white, resized, write_picture


class PendingPicture:
    """A picture on its way from the device."""

    def __init__(self, image: Tensor, write: Callable[[NDArray[np.uint8]], Artifact]) -> None:
        """`image` is [height, width, 4], from -1 to 1."""
        self._finite = download(image.isfinite().all())
        self._pixels = download(((image.float() * 0.5 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8))
        self._write = write
        self._arrival = Moment(image.device)

    def encode(self) -> Artifact:
        try:
            self._arrival.wait()
        except RuntimeError as error:
            raise DeviceFault(str(error)) from error
        if not self._finite:
            raise GenerationError(
                "The model's output was not a number (NaN or infinity), so there is no picture. Try another "
                "seed or a lower true_cfg_scale. If every job does this, the checkpoint is damaged.",
                code="not_finite",
            )
        return self._write(self._pixels.numpy())


def write_output(recipe: Recipe, model: str, seed: int, pixels: NDArray[np.uint8]) -> Artifact:
    request = recipe.request
    size = (request.width or 0, request.height or 0)
    if recipe.inpainting:
        pixels = np.asarray(recipe.inpainting.paste(Image.fromarray(pixels)))
    elif request.draw_size:  # A crop would shift the edit, whose reference was stretched to this grid.
        pixels = resized(pixels, size)
    elif request.exact_size and size != recipe.size:
        pixels = np.asarray(cropped(Image.fromarray(pixels), size))
    if request.background == "opaque":
        pixels = np.asarray(on_white(Image.fromarray(pixels)).convert("RGBA"))
    artifact = write_picture(
        pixels,
        request.output_format,
        model=model,
        seed=seed,
        quality=request.output_quality,
        composite=recipe.inpainting is not None,
    )
    details: dict[str, JsonValue] = {}
    if recipe.revised_prompt is not None:
        details["revised_prompt"] = recipe.revised_prompt
    if recipe.inpainting:
        details["mask"] = {"mode": recipe.inpainting.mask.reading, "share": recipe.inpainting.mask.share}
    return replace(artifact, details=details)
