"""Qwen-Image-Edit, which runs on the worker's own device, or with `--upstream` on vLLM-Omni."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, JsonValue

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.declared import ImageLink
from inkmill.pipeline.diffusion.config import Defaults, ModelIndex
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.engine import Artifact, EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.families.qwen_image.model import QwenImage, QwenImageArchitecture, QwenImageInput
from inkmill.pipeline.family import Limits
from inkmill.pipeline.forwarded.images import MOST_STEPS, ImageModel, true_guidance
from inkmill.pipeline.forwarded.model import Errand, ForwardedModel
from inkmill.pipeline.networks.vision.config import ImageProcessor
from inkmill.pipeline.pictures.fields import ImageRequest
from inkmill.pipeline.pictures.sizes import LEAST_SIDE, Size
from inkmill.pipeline.weights.files import files_here, single_files
from inkmill.pipeline.weights.headers import list_tensors

if TYPE_CHECKING:
    from inkmill.pipeline.diffusion.denoiser import Denoiser
    from inkmill.pipeline.diffusion.parts import Parts


_FORWARDED_FIELDS = {*ImageRequest.model_fields, "draw_size", "negative_prompt", "true_cfg_scale"}
_MOST_FORWARDED_GUIDANCE = 20  # vLLM-Omni's bound
_UNDATED = "Qwen/Qwen-Image-Edit"  # The first edit model, which takes one reference.
_UNDATED_PIPELINE = "QwenImageEditPipeline"
_MARK_OF_2511 = "__index_timestep_zero__"  # ComfyUI's empty tensor, which says what zero_cond_t does.


class QwenImageEditArchitecture(QwenImageArchitecture):
    pipeline = "QwenImageEditPlusPipeline"
    description = "Qwen-Image-Edit changes or combines reference images."
    references = range(1, 5)
    defaults = Defaults(num_inference_steps=40, true_cfg_scale=4)
    system_prompt = (
        "Describe the key features of the input image (color, shape, size, texture, objects, background), "
        "then explain how the user's text instruction should alter or modify the image. Generate a new "
        "image that meets the user's requirements while maintaining consistency with the original input "
        "where appropriate."
    )
    dropped_tokens = 64
    tokenizer_folder = "processor/"

    def read_configuration(self) -> None:
        super().read_configuration()
        self.image_processor = ImageProcessor.read(self.checkpoint)

    def load(self, parts: "Parts") -> "Denoiser[Any]":
        """2509 and 2511 have the same shapes, so follow the mark that a file of 2511 may have."""
        folder = self.checkpoint.folder / "transformer"
        own = [*folder.glob("[!.]*.safetensors"), *folder.glob("[!.]*.gguf")]
        options = parts.options
        replacing = single_files(options).get("transformer")
        if _is_marked_2511(replacing or own):
            self.transformer = self.transformer.model_copy(update={"zero_cond_t": True})
        elif replacing and not options.model_named:
            raise _unmarked(str(options.transformer))
        return super().load(parts)

    def check_lone_transformer(self, source: str) -> None:
        """A file that is still on the hub is checked by `load`."""
        paths = files_here(source)
        if paths and not _is_marked_2511(paths):
            raise _unmarked(source)

    @property
    def is_undated(self) -> bool:
        """A folder's own files say so. Without them, only the makers' id does."""
        checkpoint = self.checkpoint
        if checkpoint.has("model_index.json"):
            return checkpoint.read("model_index.json", ModelIndex).pipeline == _UNDATED_PIPELINE
        return checkpoint.source.lower() == _UNDATED.lower()

    def default_size(self, request: Request, references: Sequence[Size], limits: Limits) -> tuple[Size, str]:
        """The first reference's size, brought within the operator's limits."""
        size, field = super().default_size(request, references, limits)
        shrink = min(1, math.sqrt(limits.max_output_pixels / size.pixels))
        return Size(*(max(LEAST_SIDE, min(int(side * shrink), limits.max_side)) for side in size)), field


class QwenImageEditInput(QwenImageInput):
    """Changes or combines the reference images as the prompt says."""

    images: list[ImageLink] = Field(min_length=1, description=Request.model_fields["images"].description)


class _ForwardedEdit(ImageModel[QwenImageEditInput]):
    request_type = QwenImageEditInput

    async def make(self, request: QwenImageEditInput, errand: Errand) -> Artifact:
        guidance = true_guidance(request.true_cfg_scale, request.negative_prompt)
        return await self.draw(request, errand, guidance, request.draw_size)


class QwenImageEdit(QwenImage):
    """Its workers may run it natively or forward it, so an API must open it without the checkpoint."""

    family = "qwen-image-edit"
    request_type = QwenImageEditInput
    native_fields = frozenset(Request.model_fields.keys() - _FORWARDED_FIELDS)

    def open_architecture(self, source: str, revision: str | None) -> QwenImageEditArchitecture:
        self._revision = revision
        self._is_located = False
        architecture = QwenImageEditArchitecture(Checkpoint(source, Path(source).expanduser()))
        try:
            if not source.startswith(
                _UNDATED
            ):  # Only a fine-tune may have defaults or a schedule of its own.
                architecture = QwenImageEditArchitecture(Checkpoint.locate(source, revision))
            if architecture.checkpoint.has("model_index.json"):
                architecture.read_configuration()
        except SetupError as error:  # An upstream may still serve it. A native worker fails with this error.
            self.unreadable = error
        if architecture.is_undated:
            architecture.references = range(1, 2)
        return architecture

    def bounds(self) -> dict[str, Any]:
        most_steps = min(self.limits.max_steps, MOST_STEPS)
        usual_steps = (
            len(self.architecture.sample_sigmas or ()) or self.architecture.defaults.num_inference_steps
        )
        return super().bounds() | {
            "num_inference_steps": Field(min(usual_steps, most_steps), le=most_steps),
        }

    def is_native_only(self, filled: Mapping[str, JsonValue]) -> bool:
        scale = filled["true_cfg_scale"]
        assert isinstance(scale, int | float)
        return super().is_native_only(filled) or scale > _MOST_FORWARDED_GUIDANCE

    def check_device(self, options: EngineOptions) -> None:
        if options.transformer and not options.model_named:  # The other checks download the usual model.
            self.architecture.check_lone_transformer(options.transformer)
        super().check_device(options)

    def check_tokenizer(self) -> None:
        if not self._is_located:
            self.architecture = QwenImageEditArchitecture(Checkpoint.locate(self.source, self._revision))
            self.architecture.read_configuration()
            self._is_located = True
        super().check_tokenizer()

    def forwarded(self) -> ForwardedModel[Any]:
        return _ForwardedEdit(self.source, self._revision, self.limits)


def _is_marked_2511(paths: Sequence[Path]) -> bool:
    return any(name.endswith(_MARK_OF_2511) for path in paths for name in list_tensors(path)[0])


def _unmarked(source: str) -> SetupError:
    return SetupError(
        f"--transformer is {source}, which does not say whether it is of 2509 or of 2511, and the two run "
        f"differently. Add --model {_UNDATED}-2509 or --model {_UNDATED}-2511."
    )
