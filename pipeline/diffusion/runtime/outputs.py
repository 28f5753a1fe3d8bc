"""From what the model made to the file that a job delivers. This runs off the device's thread."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import JsonValue

from inkmill.pipeline.diffusion.runtime.task import Recipe
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.networks.language.writer import Writing
from inkmill.pipeline.pictures.write import cropped, on_white, resized, write_picture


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
