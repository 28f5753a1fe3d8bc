"""The jobs on which we must agree with diffusers, and diffusers' answer to each."""

import io
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from PIL import Image

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.fields import BLANK_PROMPT
from inkmill.pipeline.diffusion.model import PictureModel
from inkmill.pipeline.pictures.sizes import REFERENCE_MULTIPLE, Size, fit
from inkmill.pipeline.pictures.write import on_white


class Answer(NamedTuple):
    """What one side made of a job."""

    words: str
    image: Image.Image | None


def picture(seed: int, width: int, height: int, alpha: bool = False) -> bytes:
    """A PNG of smooth random colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 4 if alpha else 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(
        file, "png", compress_level=1
    )
    return file.getvalue()


def cases(architecture: Architecture, steps: int) -> dict[str, dict[str, Any]]:
    # Small enough for fp32 on one GPU, and above the least resolution, where diffusers fails on some shapes.
    side = max(min(architecture.defaults.resolution, 512), architecture.least_resolution + REFERENCE_MULTIPLE)
    plain: dict[str, Any] = {
        "prompt": "a red kite over the sea",
        "seed": 7,
        "exact_size": False,
        "resolution": side,
        "num_inference_steps": steps,
    }
    changes: dict[str, dict[str, Any]] = {
        "plain": {},
        "guided": {"negative_prompt": "a blurry photo", "true_cfg_scale": 3.0},
        "non-square": {"width": side + 70, "height": side - REFERENCE_MULTIPLE},
        "empty-prompt": {"prompt": "", "true_cfg_scale": 1.0},
        "one-reference": {"prompt": "make it blue", "images": [picture(1, 514, 556)]},
        "alpha-reference": {
            "images": [picture(2, 300, 200, alpha=True)],
            "negative_prompt": "",
            "true_cfg_scale": 2.0,
        },
        "four-references": {"images": [picture(seed, 120 + 40 * seed, 200) for seed in range(4)]},
    }
    if 0 not in architecture.references:  # It can only edit.
        plain["images"] = [picture(3, 200, 200)]
    requests = {name: plain | change for name, change in changes.items()}
    return {
        name: each
        for name, each in requests.items()
        if len(each.get("images", ())) in architecture.references
    }


class Diffusers:
    """The reference for a native picture model."""

    def __init__(self, model: PictureModel, revision: str | None, device: str | None, precision: str) -> None:
        import torch
        from diffusers import DiffusionPipeline

        checkpoint = Checkpoint.locate(model.source, revision)
        checkpoint.fetch("*/*.safetensors", "*/*.json", "processor/*", "tokenizer/*")
        torch.backends.cudnn.allow_tf32 = False
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self._model = model
        self.pipeline = DiffusionPipeline.from_pretrained(
            checkpoint.folder, dtype=dtype, use_safetensors=True
        )
        self.pipeline.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.pipeline.set_progress_bar_config(disable=True)

    def draw(self, request: Mapping[str, Any]) -> Image.Image:
        import torch

        arguments = dict(request)
        arguments.pop("exact_size", None)  # diffusers has only the other way.
        # diffusers guides only with a negative prompt, whatever the scale.
        scale = arguments.setdefault("true_cfg_scale", self._model.architecture.defaults.true_cfg_scale)
        if scale > 1:
            arguments.setdefault("negative_prompt", BLANK_PROMPT)
        if "images" in arguments:
            arguments["image"] = [Image.open(io.BytesIO(data)) for data in arguments.pop("images")]
        arguments["generator"] = torch.Generator().manual_seed(arguments.pop("seed"))
        image: Image.Image = draw_with_diffusers(self.pipeline, **arguments).images[0]
        return image.convert("RGBA")


def draw_with_diffusers(pipeline: Any, resolution: int, **arguments: Any) -> Any:
    """Call one of diffusers' pipelines, each of which has its own way to be told a resolution."""
    square = {"width": resolution, "height": resolution}
    match type(pipeline).__name__:
        case "QwenImage21Pipeline":
            return pipeline(output_resolution=resolution, **arguments)
        case "QwenImagePipeline":  # Left to itself, it cuts a prompt at half of what the model reads.
            return pipeline(max_sequence_length=1024, **square | arguments)
        case "QwenImageEditPlusPipeline":
            return _edit(pipeline, resolution, **arguments)
    return pipeline(**square | arguments)


def _edit(pipeline: Any, resolution: int, **arguments: Any) -> Any:
    """The reference, but for the two departures that docs/checking.md lists."""
    encoder = pipeline.text_encoder

    def give_pictures_rows_and_columns(_module: object, args: Any, kwargs: Any) -> Any:
        is_picture = kwargs["input_ids"] == encoder.config.image_token_id
        return args, kwargs | {"mm_token_type_ids": is_picture.int()}

    pictures = [on_white(picture.convert("RGBA")) for picture in arguments.pop("image")]
    size = fit(Size(*pictures[0].size), resolution)
    module = sys.modules[type(pipeline).__module__]
    with (
        encoder.register_forward_pre_hook(give_pictures_rows_and_columns, with_kwargs=True),
        patch.object(module, "VAE_IMAGE_SIZE", resolution**2),
    ):
        return pipeline(image=pictures, **size._asdict() | arguments)
