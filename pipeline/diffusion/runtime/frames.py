"""A picture on its way from the device."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkmill.pipeline.device.timeline import Moment, download
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import DeviceFault, GenerationError


class PendingPicture:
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
