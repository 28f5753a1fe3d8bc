"""A guess at a picture from its latents, for a thousandth of the VAE's work."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.networks.vae.autoencoder import Vae
from inkmill.pipeline.pictures.sizes import TOKEN_PIXELS, Size

_PIXELS = 4  # for each token's side
_FEATURES = 512  # a linear map alone draws a clear background as half-opaque green
_CELL = 96
_GROUNDS = {0: (128, 0, 128, 0), 1: (255, 255, 255, 255), 2: (0, 0, 0, 255)}  # the model's clear is purple


class Previewer:
    """Maps each token to a few pixels, by a regression that is fitted to the VAE at start-up."""

    def __init__(self, vae: Vae, device: torch.device) -> None:
        # On a GPU the chart has a reference's usual size, so that cuDNN plans its convolutions only once.
        side = 1024 if device.type == "cuda" else 6 * _CELL
        chart = torch.from_numpy(_colour_chart(side))
        if not vae.alpha:
            chart[..., 3] = 255
        self._opaque = not vae.alpha
        latents = vae.encode(upload(chart, device))
        channels, generator = latents.shape[1], torch.Generator().manual_seed(0)
        self._directions = (torch.randn(channels, _FEATURES, generator=generator) / channels**0.5).to(device)
        self._offsets = (torch.randn(_FEATURES, generator=generator) / 2).to(device)

        small = functional.avg_pool2d(chart.permute(2, 0, 1) / 127.5 - 1, TOKEN_PIXELS // _PIXELS)
        patches = small.unfold(1, _PIXELS, _PIXELS).unfold(2, _PIXELS, _PIXELS).permute(1, 2, 3, 4, 0)
        features, targets = self._features(latents).cpu().double(), patches.flatten(0, 1).flatten(1).double()
        ridge = 0.003 * len(features) * torch.eye(features.shape[1])
        self._weight = (
            torch.linalg.solve(features.T @ features + ridge, features.T @ targets).float().to(device)
        )

    def __call__(self, latents: Tensor, size: Size) -> Tensor:
        patches: Tensor = (self._features(latents) @ self._weight).view(*size.grid, _PIXELS, -1)
        image = patches.transpose(1, 2).reshape(size.grid[0] * _PIXELS, -1, 4)
        if self._opaque:
            image[..., 3] = 1
        return image

    def _features(self, latents: Tensor) -> Tensor:
        bent = torch.addmm(self._offsets, latents, self._directions).relu_()
        return torch.cat([latents, bent, torch.ones_like(latents[:, :1])], dim=1)


def _colour_chart(side: int) -> NDArray[np.uint8]:
    """Discs of random colours, on grounds that are clear, white, black or random too."""
    random = np.random.default_rng(0)
    chart = Image.new("RGBA", (side, side))
    cells = math.ceil(side / _CELL)
    draw = ImageDraw.Draw(chart)

    def colour() -> tuple[int, ...]:
        return (*random.integers(-128, 384, 3).clip(0, 255).tolist(), 255)

    for index, (row, column) in enumerate(np.ndindex(cells, cells)):
        corner = np.array([column, row]) * _CELL
        draw.rectangle([*corner, *(corner + _CELL)], _GROUNDS.get(index % 7) or colour())
        draw.circle(
            (corner + random.uniform(0.35, 0.65, 2) * _CELL).tolist(),
            random.uniform(0.2, 0.4) * _CELL,
            colour(),
        )
    return np.array(chart)
